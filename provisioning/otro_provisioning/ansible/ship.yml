---
- name: Supply the keeper, and run it
  hosts: otro_hosts
  become: true
  gather_facts: false
  tasks:
    - name: Supply the keeper
      ansible.builtin.import_tasks: tasks/supply.yml

    - name: Configure the keeper
      ansible.builtin.copy:
        content: "{{ otro.keeper }}"
        dest: "{{ otro.folder }}/keeper.json"
        mode: "0600"
      diff: false

    - name: Run the keeper
      ansible.builtin.import_role:
        name: otro_daemon
      vars:
        otro_daemon_name: keeper
        otro_daemon_command: "{{ otro.folder }}/otro-keeper keep"
        otro_daemon_inputs: [keeper.json, keeper.zip, otro-keeper]
        otro_daemon_folder: "{{ otro.folder }}"
        otro_daemon_systemd: "{{ otro.managed }}"

    # Only now, since a keeper of release 0.1.0 imports from it for as long as it runs.
    - name: Remove the keeper's earlier code
      ansible.builtin.file:
        path: "{{ otro.folder }}/agent.zip"
        state: absent
