"""The config file: typed settings, read from YAML."""

from gpuwatch.config.file import load
from gpuwatch.config.schema import Config

__all__ = ["Config", "load"]
