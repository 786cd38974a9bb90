# Emitted by pytk in format 1. Checksum: 86b3555f0feec285
from setuptools import setup

setup(
    name="kept",
    version="1.0",
    packages=["kept"],
    package_data={"kept": ["*.cu", "*.cuh"]},
    install_requires=["pytk-kernels"],
)
