"""Ansible's YAML inventories. In inventory.py: `from ongpu.ansible import load; load("hosts.yml", globals())`."""

from ongpu.ansible.groups import load

__all__ = ["load"]
