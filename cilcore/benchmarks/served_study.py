"""Start the service, upload a dataset and train one study through the API and a Celery worker.

usage: python -m cilcore.benchmarks.served_study DATA.npz SPEC.json DEVICE
"""

import json
import sys
import time

from cilcore.client.service import Client
from cilcore.service.supervisor import SupervisedProcess, terminate_on_exit
from cilcore.settings import Settings


def run_served_study(data_file: str, spec_file: str, device: str) -> None:
    url_file = Settings.from_environment().url_file
    service = SupervisedProcess(["up", "--port=0", "--workers=1", f"--device={device}"], sys.stderr.buffer)
    with terminate_on_exit([service]):
        while not (url_file.exists() and url_file.stat().st_size):
            if service.process.poll() is not None:
                sys.exit(service.process.returncode)
            time.sleep(0.05)
        with Client() as client:
            client.add_dataset("cifar100", data_file)
            client.submit(spec_file).wait(progress=False)


if __name__ == "__main__":
    run_served_study(*sys.argv[1:])
    print(json.dumps({"items": []}))
