---
- name: Make OTRO's folders
  ansible.builtin.file:
    path: "{{ otro_keeper_folder }}/{{ item }}"
    state: directory
    mode: "0755"
  loop: [store, replicas]

- name: Install the keeper's libraries
  when: not otro_keeper_python
  tags: [packages]
  block:
    - name: Install Python's tools
      ansible.builtin.apt:
        name: [python3-venv, python3-packaging]

    - name: List the libraries with their hashes
      ansible.builtin.copy:
        src: requirements.txt
        dest: "{{ otro_keeper_folder }}/requirements.txt"
        mode: "0644"

    - name: Install the libraries
      ansible.builtin.pip:
        requirements: "{{ otro_keeper_folder }}/requirements.txt"
        extra_args: "--require-hashes --only-binary=:all:"
        virtualenv: "{{ otro_keeper_folder }}/venv"
        virtualenv_command: python3 -m venv

- name: Install the keeper's code
  ansible.builtin.copy:
    src: "{{ otro_keeper_archive }}"
    dest: "{{ otro_keeper_folder }}/keeper.zip"
    mode: "0644"

- name: Install the keeper
  ansible.builtin.copy:
    content: |
      #!/bin/sh
      exec {{ (otro_keeper_python or otro_keeper_folder ~ '/venv/bin/python') | quote }} {{ otro_keeper_folder }}/keeper.zip \
        --folder {{ otro_keeper_folder }} --libvirt {{ otro_keeper_libvirt }} "$@"
    dest: "{{ otro_keeper_folder }}/otro-keeper"
    mode: "0755"

- name: Keep its earlier name working
  ansible.builtin.file:
    src: otro-keeper
    dest: "{{ otro_keeper_folder }}/otro-host"
    state: link
    force: true
    follow: false
