---
# Ansible compares checksums before and after each transfer.
- name: Ship the files that the host lacks
  ansible.builtin.copy:
    src: "{{ item.source }}"
    dest: "{{ otro_store_folder }}/{{ item.stored }}"
    mode: "0644"
    validate: "{{ check if item.sha256 else omit }}"
  vars:
    check: >-
      sh -c 'echo "{{ item.sha256 }}  $0" | sha256sum --check --status
      || { echo "{{ item.stored[65:] }} is not the one in release.json. Run make image." >&2; exit 1; }' %s
  loop: "{{ otro_store_files }}"
  loop_control:
    label: "{{ item.stored }}"
