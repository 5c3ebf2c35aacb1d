---
- name: Ship the files of a release or a model
  hosts: otro_hosts
  become: true
  gather_facts: false
  roles:
    - role: otro_store
      otro_store_folder: "{{ otro.folder }}/store"
      otro_store_files: "{{ otro.files }}"
