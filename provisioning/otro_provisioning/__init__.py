"""Deploys the appliance with Ansible, and runs the fleet afterwards.

The whole package is private, so use its commands: docs/python-api.md.
"""
