"""Drives the simulated Azure with Microsoft's own client: URL, token and CA file."""

import sys
import time

from azure.core.credentials import AccessToken
from azure.core.exceptions import HttpResponseError
from azure.mgmt.network import NetworkManagementClient

url, token, authority = sys.argv[1:]
assert url.startswith("https://127.0.0.1:")


class Credential:
    def get_token(self, *_scopes, **_options):
        return AccessToken(token, int(time.time()) + 3600)


client = NetworkManagementClient(
    Credential(),
    "00000000-0000-0000-0000-000000000000",
    base_url=url,
    api_version="2025-05-01",
    connection_verify=authority,
    polling_interval=0.05,
)
addresses, balancers = client.public_ip_addresses, client.load_balancers


def standard(properties):
    return {
        "location": "westeurope",
        "sku": {"name": "Standard"},
        "properties": properties,
    }


def make_address(name):
    properties = {
        "publicIPAllocationMethod": "Static",
        "dnsSettings": {"domainNameLabel": name},
    }
    body = standard(properties)
    return addresses.begin_create_or_update("cluster", name, body).result()


first, second = make_address("first"), make_address("second")
assert first.ip_address and first.provisioning_state == "Succeeded"
assert [address.name for address in addresses.list("cluster")] == ["first", "second"]

try:
    make_address("taken")
    sys.exit("a taken label was accepted")
except HttpResponseError as refusal:
    assert refusal.error.code == "DnsRecordInUse"

frontend = {"name": "front", "properties": {"publicIPAddress": {"id": first.id}}}
body = standard({"frontendIPConfigurations": [frontend]})
balancer = balancers.begin_create_or_update("cluster", "balancer", body).result()
assert balancer.frontend_ip_configurations[0].name == "front"

balancers.begin_delete("cluster", "balancer").result()
for address in (first, second):
    addresses.begin_delete("cluster", address.name).result()
assert not list(addresses.list("cluster"))
