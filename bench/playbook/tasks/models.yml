- name: List the models
  ansible.builtin.uri: {url: "{{ api }}/tags"}
  register: stored
  until: stored.status == 200
  retries: 120
  delay: 1

- name: Pull the missing ones
  ansible.builtin.uri:
    url: "{{ api }}/pull"
    method: POST
    body_format: json
    body: {model: "{{ item.name }}", insecure: "{{ item.insecure }}", stream: false}
    timeout: 3600
  loop: "{{ ollama_models | rejectattr('name', 'in', stored.json.models | map(attribute='name')) }}"
  changed_when: true
