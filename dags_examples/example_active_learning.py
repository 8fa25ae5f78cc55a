"""Learn a potential for copper from as few calculations as will do, with ASE, which the nodes need not have.

In each round, a committee of models is trained on all labels so far. The structures on which it disagrees most get a
folder each, and are labelled. ASE's EMT stands for a DFT code. A later run with a lower ``tolerance``, in eV an atom,
reuses all of this and goes on from there.
"""

from airflow.sdk import DAG, get_current_context

from airflow_hpc_provider import Job, Policy, Progress, Resources
from airflow_hpc_provider.operators.slurm import SlurmOperator

LABELS_A_ROUND, MOST_ROUNDS = 8, 12


def label():
    """Works in a folder with a POSCAR, as a DFT code would."""
    import ase.io
    from ase.calculators.emt import EMT

    atoms = ase.io.read("POSCAR")
    atoms.calc = EMT()
    energy = atoms.get_potential_energy()
    ase.io.write("label.xyz", atoms)
    return energy / len(atoms)


def describe(atoms):
    import numpy as np
    from ase.neighborlist import neighbor_list

    distances = neighbor_list("d", atoms, 5.0)[:, None]
    shells = np.exp(-((distances - np.linspace(2, 4.5, 8)) ** 2) / 0.3) * (1 + np.cos(np.pi * distances / 5))
    return np.append(shells.sum(axis=0) / len(atoms), 1)


def explore(number, wanted):
    """Trains on the labels below its folder, and writes the next structures into ``0/``, ``1/`` and so on."""
    from pathlib import Path

    import ase.io
    import numpy as np
    from ase.build import bulk

    dice = np.random.default_rng(number)
    candidates = [bulk("Cu", a=a, cubic=True) for a in dice.uniform(3.45, 3.75, 60)]
    for atoms in candidates:
        atoms.rattle(dice.uniform(0, 0.1), rng=dice)
    doubts, found = np.ones(len(candidates)), {}
    if known := [ase.io.read(path) for path in sorted(Path().glob("label_*/label.xyz"))]:
        x = np.array([describe(atoms) for atoms in known])
        y = np.array([atoms.get_potential_energy() / len(atoms) for atoms in known])
        samples = dice.integers(len(y), size=(8, len(y)))
        committee = np.array([np.linalg.lstsq(x[rows], y[rows], rcond=1e-4)[0] for rows in samples]).T
        doubts = (np.array([describe(atoms) for atoms in candidates]) @ committee).std(axis=1)
        sizes = np.linspace(3.5, 3.7, 41)
        energies = np.array([describe(bulk("Cu", a=a)) for a in sizes]) @ committee.mean(axis=1)
        found = {"lattice_constant": sizes[energies.argmin()]}
    for place, chosen in enumerate(np.argsort(-doubts, kind="stable")[:wanted]):
        Path(str(place)).mkdir(exist_ok=True)
        ase.io.write(f"{place}/POSCAR", candidates[chosen])
    return {"labels": len(known), "doubt": doubts.max(), **found}


def propose(progress: Progress) -> list[Job]:
    if progress.live:
        return []
    settings = get_current_context()["params"]
    rounds = [job for job in progress.ended if job.name.startswith("explore_")]
    if not rounds or f"label_{len(rounds) - 1}_0" in progress.params:
        labels = [{"jobs": "label_*", "source": "label.xyz", "min_success_ratio": 0.8}] if rounds else []
        params = {"number": len(rounds), "wanted": LABELS_A_ROUND}
        return [Job(name=f"explore_{len(rounds)}", function=explore, params=params, inputs=labels)]
    last = rounds[-1]
    if last.status != "completed" or last.objectives["doubt"] < settings["tolerance"] or len(rounds) == MOST_ROUNDS:
        return []
    return [
        Job(
            name=f"label_{len(rounds) - 1}_{place}",
            function=label,
            inputs={"job": last.name, "source": f"{place}/POSCAR"},
            outputs={"path": "label.xyz", "publish_to": settings["project"]},
        )
        for place in range(LABELS_A_ROUND)
    ]


with DAG("example_active_learning", params={"project": "~/copper", "tolerance": 0.01}):
    SlurmOperator(
        task_id="learn",
        conn_id="cluster",
        propose=propose,
        job_defaults=Job(requirements="ase==3.30.0"),
        policy=Policy(pack=Resources(cpus=4, walltime="1h"), poll_interval=5),
        reuse_completed="any_run",
    )
