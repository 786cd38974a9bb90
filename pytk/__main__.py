import sys

from pytk._cli import main

sys.exit(main())
