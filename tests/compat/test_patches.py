"""Each row of the table of patches is still needed, and the table is all that changes."""

import json
import os
import re

import pytest
from support import ROOT, WITH_SUPPORT, run_command
from support.patch_cases import CASES

from torch_webgpu_ops.compat import patches


def test_each_patch_has_a_case():
    assert {patch.name for patch in patches()} == set(CASES)


@pytest.mark.each_torch
@pytest.mark.skipif(not hasattr(os, "fork"), reason="each case needs a process")
def test_each_case_passes_with_its_patch_and_fails_as_expected_without(tmp_path):
    outcomes = json.loads(run_command("-m", "support.patch_cases", tmp_path, env=WITH_SUPPORT, timeout=900))
    assert {name: outcome for name, outcome in outcomes["with"].items() if outcome != "passes"} == {}
    without = outcomes["without"]
    assert without.keys() == {name for name, case in CASES.items() if case.applies}
    assert {name: got for name, got in without.items() if not re.search(CASES[name].failure, got)} == {}


def test_the_package_mocks_nothing():
    sources = (ROOT / "torch_webgpu_ops").rglob("*.py")
    assert [path.name for path in sources if "unittest" in path.read_text()] == []
