"""Adapters for Ray Serve and Ray Data. Ray itself is imported only when one of them is used."""

from seqdraft.serving.data import generate_dataset
from seqdraft.serving.instance import private_ray

__all__ = ["generate_dataset", "private_ray"]
