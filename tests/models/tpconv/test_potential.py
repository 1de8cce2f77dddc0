import ase.build
import jax
import numpy as np
import pytest
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from flax import nnx

import jaxprec as jp
from jaxprec import train
from jaxprec.data import AtomsData, AtomsOptions
from jaxprec.data.readers.extxyz import read_frames
from jaxprec.data.readers.paths import find_file
from jaxprec.models.tpconv import Calculator, Potential, PotentialConfig
from support import BF16, relative_error
from support.cli import command, in_a_process
from support.training import make_steps, read_metrics

G2 = "bundled:g2_rattled_emt.extxyz.gz"
KNOWN = {"elements": (1, 6, 8), "element_energies": (-13.6, -1030.0, -2040.0)}


def potential(preset="fp32", **changes):
    config = PotentialConfig(
        **{"channels": (4, 2), "num_layers": 2, "cutoff": 3.0} | KNOWN | changes
    )
    return Potential(config, policy=jp.Policy.named(preset), rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def calculator():
    return Calculator(potential(mean_neighbours=10))


def crystal():
    atoms = ase.build.bulk("CO", "zincblende", a=3.8)
    atoms.rattle(0.1)
    return atoms


@pytest.mark.parametrize(
    "atoms", [ase.build.molecule("CH3OH"), crystal()], ids=["molecule", "crystal"]
)
def test_forces_and_stress_match_finite_differences(calculator, atoms):
    atoms.calc = calculator
    assert relative_error(atoms.get_forces(), calculate_numerical_forces(atoms, 5e-3)) < 3e-3
    if atoms.pbc.any():
        assert relative_error(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-3)) < 3e-3


def test_the_energy_has_the_symmetries_of_space_and_of_the_lattice(calculator):
    atoms = crystal()
    energy, forces = calculator.get_potential_energy(atoms), calculator.get_forces(atoms)
    assert calculator.get_potential_energy(atoms.repeat((2, 1, 1))) == pytest.approx(
        2 * energy, abs=1e-4
    )
    atoms.positions += [1e5, 0, 0]
    atoms.rotate(90, "z", rotate_cell=True)
    assert calculator.get_potential_energy(atoms) == pytest.approx(energy, abs=1e-4)
    assert relative_error(calculator.get_forces(atoms), forces[:, [1, 0, 2]] * [-1, 1, 1]) < 1e-4


def test_nothing_jumps_at_the_cutoff(calculator):
    inside, outside = (ase.Atoms("CO", [(0, 0, 0), (0, 0, z)]) for z in (2.999, 3.001))
    energies = [calculator.get_potential_energy(atoms) for atoms in (inside, outside)]
    assert energies[0] == pytest.approx(energies[1], abs=1e-6)
    assert np.abs(calculator.get_forces(inside)).max() < 1e-4


def test_an_element_that_training_did_not_see_is_named(calculator):
    with pytest.raises(ValueError, match="has N, which training did not see; it saw H, C, O"):
        calculator.get_potential_energy(ase.build.molecule("NH3"))


def test_narrow_positions_are_refused():
    batch = AtomsData(AtomsOptions(path=G2), batch_size=1).train_batch(0)
    row = {name: x[0] for name, x in batch.items()}
    with pytest.raises(jp.JaxprecError, match="positions must be FP32"):
        potential()(row | {"positions": row["positions"].astype(BF16)})


@pytest.mark.whole_steps
@pytest.mark.slow
def test_meshes_and_padding_change_no_gradient():
    def gradients(preset, rows, **mesh):
        model, task = potential(preset, num_layers=1), train.EnergyAndForces()
        batch = AtomsData(AtomsOptions(path=G2, cutoff=3.0), batch_size=8, rows=rows).train_batch(0)
        steps = make_steps(model, task=task, **mesh)
        arguments = steps.start(model), steps.place(batch), task.counts(batch)
        return jax.device_get(jax.jit(steps.gradients)(*arguments)[0])

    expected = gradients("fp32", 1)
    assert relative_error(gradients("fp32", 8, data=2, microbatches=2), expected) < 1e-5
    # Sharded BF16 kernels travel as integers, which a second derivative has to see through.
    narrow = gradients("bf16", 4, data=2, fsdp=2)
    for pair in zip(*map(jax.tree.leaves, (narrow, expected)), strict=True):
        assert relative_error(*pair) < 0.1


@pytest.mark.exhaustive
@pytest.mark.whole_steps
@pytest.mark.slow
def test_energies_alone_train_too(tmp_path):
    small = ["model.num_layers=1", "model.channels=[8]", "train.steps=60", "mesh.data=2"]
    small += ["data.forces_key=null", "optimizer.warmup_steps=5", "eval.every=1"]
    command("train", "tpconv-tiny", *small, f"run_dir={tmp_path}")
    first, *_, last = read_metrics(tmp_path)
    assert "force_rmse" not in last
    assert last["eval_energy_rmse"] < first["eval_energy_rmse"] * 0.8
    assert "already at step 60" in command("train", tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quickstart model={name:~tpconv}", "all for atoms"),
        ("tpconv-tiny data.energy_key=U0", "has no energy called 'U0'"),
        ("tpconv-tiny data.group_by=nme", "Did you mean 'name'"),
        ("tpconv-tiny data.cutof=4", "Did you mean 'data.cutoff'"),
        ("tpconv-tiny data.energy_unit=Hartree", "Did you mean 'hartree'"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path):
    words = [word.replace("~", " ") for word in arguments.split()]
    assert message in command("train", *words, f"run_dir={tmp_path}", succeeds=False)


@pytest.mark.exhaustive
def test_the_recipe_soon_learns_forces_and_loads_as_a_calculator(tmp_path):
    arguments = ["tpconv-tiny", "train.steps=300", f"run_dir={tmp_path}"]
    result = in_a_process("-m", "jaxprec.cli", "train", *arguments)
    assert result.returncode == 0, result.stderr
    assert read_metrics(tmp_path)[-1]["eval_force_rmse"] < 2.7969 / 3
    frame, calculator = read_frames(find_file(G2), "energy", "forces")[0], Calculator(tmp_path)
    assert relative_error(calculator.get_forces(frame.atoms), frame.forces) < 1 / 3
    assert calculator.get_potential_energy(frame.atoms) == pytest.approx(frame.energy, abs=0.7)
