"""A released path of parts of `otro_client` and `otro_protocol`."""

from otro_base.moved import forward

forward(
    __name__,
    server="otro_protocol.http.server",
    streaming="otro_protocol.http.streaming",
    guest="otro_client.session.guest",
    app="otro_client.apis.app",
    answers="otro_client.apis.answers",
    parameters="otro_client.apis.parameters",
    prompts="otro_client.apis.prompts",
    template="otro_client.templates.template",
    sandbox="otro_client.templates.sandbox",
    traced="otro_client.templates.traced",
    budget="otro_client.templates.allowance",
    replies="otro_client.replies.parser",
)
