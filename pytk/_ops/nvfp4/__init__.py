"""NVFP4: e2m1 codes, two to a byte, an e4m3 scale for each 16 of them, and a global scale."""
