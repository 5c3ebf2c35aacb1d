all:
  vars:
    ansible_user: ops
    otro_url: https://llm.example.com:8443
    otro_model_name: Qwen3-8B
    otro_offline: true
    otro_drain_seconds: 300
    otro_tokenizer: {memory_mb: 256, cores: 2}
  children:
    otro_hosts:
      hosts:
        gpu1: {ansible_host: 192.0.2.11, otro_gpus: ["0000:17:00.0", "0000:ca:00.0"]}
    otro_balancers:
      hosts:
        lb1: {ansible_host: 192.0.2.5, otro_port: 443}
