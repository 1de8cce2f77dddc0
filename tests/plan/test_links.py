"""The ways in which XLA writes a collective's groups."""

import pytest

from jaxprec.plan.links import Fabric, transfer_of
from jaxprec.programs.hlo import Program

TWO_NODES = Fabric([0] * 4 + [1] * 4)
NEAR, FAR = {"nvlink": 48, "network": 0}, {"nvlink": 0, "network": 32}
HALF = {"nvlink": 16, "network": 32}


@pytest.mark.parametrize(
    ("groups", "sent"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", NEAR),
        ("{{0,4},{1,5},{2,6},{3,7}}", FAR),
        ("{}", {"nvlink": 24, "network": 32}),
        ("[2,4]<=[8]", NEAR),
        ("[4,2]<=[2,4]T(1,0)", FAR),
        ("mesh['a'=2,'b'=2,'c'=2] {'b','c'}", NEAR),
        ("mesh['a'=2,'b'=2,'c'=2] {'a','c'}", HALF),
        ("mesh['a'=8] {'a':(1)2}", FAR),
        ("mesh['a'=8] {'a':(2)4}", NEAR),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", FAR),
    ],
)
def test_an_all_to_all_sends_each_peer_its_part_over_the_link_between_them(groups, sent):
    program = Program(
        "ENTRY %main (x: f32[16]) -> f32[16] {\n"
        "  %x = f32[16]{0} parameter(0)\n"
        f"  ROOT %y = f32[16]{{0}} all-to-all(%x), replica_groups={groups}, dimensions={{0}}\n"
        "}"
    )
    assert transfer_of(program, program.named["y"], TWO_NODES) == sent
