"""Packages the roles from their real folders, since the links in stampede/ are plain files in some checkouts."""

from setuptools import find_packages, setup

ROLES = ("actors", "learner", "service")

library = find_packages(include=["stampede*"], exclude=[f"stampede.{role}*" for role in ROLES])
roles = [f"stampede.{name}" for name in find_packages(include=[f"{role}*" for role in ROLES])]
setup(packages=library + roles, package_dir={f"stampede.{role}": role for role in ROLES})
