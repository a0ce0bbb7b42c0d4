"""Maps the eddy kinetic energy of a made-up ocean, with xarray, Cubed and Shunter."""

import argparse
import tempfile
from pathlib import Path

import cubed
import numpy as np
import shunter.cubed
import xarray as xr
from cubed.diagnostics.tqdm import TqdmProgressBar
from matplotlib.figure import Figure

LATITUDES, LONGITUDES = np.linspace(-80, 80, 160), np.linspace(0, 359, 360)


def write_ocean(path: Path, days: int) -> None:
    """Two meandering currents, with noise that is strongest along them. Ten days at a time."""
    random = np.random.default_rng(0)
    meander = 8 * np.sin(np.deg2rad(3 * LONGITUDES))
    jets = sum(np.exp(-(((LATITUDES[:, None] - at - meander) / 7) ** 2)) for at in (-50, 38))
    for day in range(0, days, 10):
        u, v = (0.05 + 0.4 * jets) * random.normal(size=(2, 10, len(LATITUDES), len(LONGITUDES)))
        axes = "time", "lat", "lon"
        part = xr.Dataset(
            {"u": (axes, u + jets), "v": (axes, v)}, {"lat": LATITUDES, "lon": LONGITUDES}
        )
        if day:
            part.to_zarr(path, append_dim="time", consolidated=False)
        else:
            part.to_zarr(
                path, encoding={name: {"chunks": u.shape} for name in "uv"}, consolidated=False
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="the daemon's")
    parser.add_argument("--days", type=int, default=360, help="rounded up to a multiple of 10")
    parser.add_argument("-o", "--output", default="eddies.png")
    arguments = parser.parse_args()
    if arguments.days < 1:
        parser.error("--days must be at least 1")

    executor = shunter.cubed.ShunterExecutor(arguments.address)
    with tempfile.TemporaryDirectory() as folder, cubed.config.set({"spec.work_dir": folder}):
        write_ocean(Path(folder) / "ocean", arguments.days)
        ocean = xr.open_zarr(Path(folder) / "ocean", consolidated=False, chunked_array_type="cubed")
        eddies = ocean - ocean.mean("time")
        energy = ((eddies.u**2 + eddies.v**2) / 2).mean("time")
        energy = energy.compute(executor=executor, callbacks=[TqdmProgressBar()])
    print(executor.summary)

    figure = Figure(figsize=(9, 4), layout="constrained")
    energy.rename("eddy kinetic energy, m²/s²").plot(ax=figure.subplots())
    figure.savefig(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
