---
- name: Have each host carry out a request
  hosts: otro_hosts
  become: true
  gather_facts: false
  tasks:
    # A host with nothing deployed gives an empty reply. The caller knows what it asked to change.
    # otro-host is the keeper's name on a host of release 0.1.0, and a link to it on a later one.
    - name: Call the keeper
      ansible.builtin.command:
        argv: ["{{ otro.folder }}/otro-host", call]
        stdin: "{{ otro.request }}"
        removes: "{{ otro.folder }}/otro-host"
      environment:
        OTRO_HOLDER: "{{ otro.holder | default('') }}"
      register: call

    - name: Reply
      ansible.builtin.import_tasks: tasks/reply.yml
      vars:
        answer: "{{ call.stdout if call is changed else '{}' }}"
