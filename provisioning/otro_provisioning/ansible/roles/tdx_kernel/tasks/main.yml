---
- name: Add the kernel's options
  ansible.builtin.copy:
    content: |
      GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {{ tdx_kernel_options | join(' ') }}"
    dest: "{{ host_root }}/etc/default/grub.d/otro.cfg"
    mode: "0644"
    validate: sh -n %s

- name: Look for them in the boot menu
  ansible.builtin.command:
    argv: [grep, -qF, "{{ tdx_kernel_options | join(' ') }}", "{{ host_root }}/boot/grub/grub.cfg"]
  register: tdx_kernel_menu
  check_mode: false
  changed_when: false
  failed_when: false

- name: Write the boot menu
  ansible.builtin.command: update-grub
  when: tdx_kernel_menu.rc != 0
  changed_when: true

- name: Load the modules for passthrough and for the doctor at each boot
  ansible.builtin.copy:
    content: |
      msr
      iommufd
      vfio_iommu_type1
      vfio-pci
    dest: "{{ host_root }}/etc/modules-load.d/otro.conf"
    mode: "0644"
  notify: Load the modules

- name: Apply those changes
  ansible.builtin.meta: flush_handlers

- name: Read the running kernel's options
  ansible.builtin.slurp:
    src: "{{ host_root }}/proc/cmdline"
  register: tdx_kernel_running

- name: Reboot, as asked, since the kernel runs without them
  ansible.builtin.reboot:
    reboot_timeout: 1800
  when:
    - tdx_kernel_reboot
    - tdx_kernel_options is not subset((tdx_kernel_running.content | b64decode).split())
