---
argument_specs:
  main:
    short_description: Installs the keeper
    options:
      otro_keeper_folder:
        type: str
        required: true
        description: Where it and the guests' files go.
      otro_keeper_archive:
        type: str
        required: true
        description: Its code, on the operator's machine.
      otro_keeper_libvirt:
        type: str
        required: true
        description: The URI of libvirt.
      otro_keeper_python:
        type: str
        required: true
        description: A Python that has its libraries, or empty to install them.
