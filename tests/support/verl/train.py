"""verl's own `main_ppo`, which takes this script's arguments. It runs in verl's environment."""

import runpy

from confined import ray_for_verl

with ray_for_verl():
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
