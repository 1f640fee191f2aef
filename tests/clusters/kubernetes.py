"""Checks examples/kubernetes against a real API server, and runs its commands as they are confined.

    python3 tests/clusters/kubernetes.py target/dist target/tools/kubernetes/bin

It needs root. Kubernetes's own controllers make the pods, and no kubelet runs them. Instead, the
agent and the watch run here, with the commands, users and capabilities of their pods.
"""

import json
import os
import sys
import time
from pathlib import Path

from rig import REPOSITORY, apart, install, sh, start, until

EXAMPLES = REPOSITORY / "examples/kubernetes"
RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
NODE = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-node-7"}}


def boot():
    sh("ip link set lo up; openssl genrsa -out key.pem 2048")
    Path("users.csv").write_text("admin-token,admin,1,system:masters\n")
    start("etcd --data-dir=etcd", "etcd.log")
    start(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs"
        " --bind-address=127.0.0.1 --advertise-address=10.0.0.1 --endpoint-reconciler-type=none"
        " --token-auth-file=users.csv --authorization-mode=RBAC"
        " --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=test"
        " --service-account-key-file=key.pem --service-account-signing-key-file=key.pem",
        "apiserver.log",
    )
    os.environ["KUBECONFIG"] = str(Path("kubeconfig").resolve())
    sh("kubectl config set-cluster c --server=https://127.0.0.1:6443 --insecure-skip-tls-verify")
    sh("kubectl config set-credentials u --token=admin-token")
    sh("kubectl config set-context c --cluster=c --user=u; kubectl config use-context c")
    until("the API server", lambda: sh("kubectl get --raw /readyz", check=False) == "ok", 120)
    start("kube-controller-manager --kubeconfig=kubeconfig --secure-port=0", "controllers.log")


def pods(namespace, count):
    def listed():
        found = json.loads(sh(f"kubectl get pods --namespace={namespace} -o json"))["items"]
        return len(found) == count and sorted(found, key=lambda pod: pod["metadata"]["name"])

    return until(f"{count} pods in {namespace}", listed, 120)


def apply():
    """Returns the containers of the agent and of the watch."""
    Path("node.json").write_text(json.dumps(NODE))
    sh("kubectl create -f node.json; kubectl create namespace users")
    sh(f"kubectl label namespace users {RESTRICTED}")
    strictly = "kubectl apply --validate=strict --warnings-as-errors"
    sh(f"{strictly} -f {EXAMPLES}/fabtrace.yaml")
    sh(f"{strictly} --namespace=users -f {EXAMPLES}/job.yaml")
    sh("kubectl create secret generic fabtrace-token --namespace=fabtrace --from-file=token")
    agent, watch = pods("fabtrace", 2)
    assert agent["spec"]["hostPID"]
    for namespace, service, count in [
        ("fabtrace", "fabtrace-agents", 1),
        ("fabtrace", "fabtrace-watch", 1),
        ("users", "train", 2),
    ]:
        pods(namespace, 2)
        spec = json.loads(sh(f"kubectl get service {service} --namespace={namespace} -o json"))[
            "spec"
        ]
        selector = ",".join(map("=".join, spec["selector"].items()))
        assert (
            len(sh(f"kubectl get pods --namespace={namespace} -l {selector} -o name").split())
            == count
        )
    # Only the agent needs more than the strictest standard allows.
    said = sh(f"kubectl label --dry-run=server --overwrite namespace fabtrace {RESTRICTED}")
    assert "fabtrace-agent" in said and "fabtrace-watch" not in said, said
    return agent["spec"]["containers"][0], watch["spec"]["containers"][0]


def run_confined(container, user):
    added = container["securityContext"]["capabilities"].get("add", [])
    capabilities = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
    command = " ".join(container["command"]).replace("$(NODE_NAME)", NODE["metadata"]["name"])
    command = command.replace("/secret/", "").replace("/evidence", "evidence")
    confine = f"setpriv --reuid={user} --no-new-privs --bounding-set={capabilities} --inh-caps=-all"
    start(f"unshare --ipc {confine} {command}", f"{container['name']}.log")


def check(agent, watch):
    Path("hosts").write_text("127.0.0.1 localhost fabtrace-agents.fabtrace.svc\n")
    sh("mount --bind hosts /etc/hosts")
    run_confined(agent, 0)
    watch["command"].append("--grace=5s")
    run_confined(watch, 65534)
    pods = []
    for index in range(2):
        variables = f"POD_NAME=train-{index}-x7k2p NODE_INDEX={index} FABTRACE_JOB_ID=train"
        # Without `fabtrace run`, the stack can only be the agent's own.
        script = (
            f"hostname train-{index}; mount -t tmpfs -o size=16g tmpfs /dev/shm;"
            f' eval "$(fabtrace info --env --profiler-only)";'
            f" exec setpriv --reuid=1000 --regid=1000 --clear-groups env {variables} torchrun"
        )
        pod = f"unshare --pid --kill-child --mount-proc --uts --ipc sh -ec '{script}'"
        pods.append(start(pod, f"pod-{index}.log"))
    until("the job to work", Path("board-train/warm").exists)
    Path("hang").touch()
    until("a finding", lambda: '"raised"' in Path("watch.log").read_text(), 15)
    for pod in pods:
        sh(f"kill -KILL $(cat /proc/{pod.pid}/task/{pod.pid}/children)")
    time.sleep(6)
    report = json.loads(sh("fabtrace diagnose --json --agents localhost --token-file token", False))
    culprit = report["findings"][0]["culprit"]
    place = [report["job"], culprit["rank"], culprit["pod"], culprit["node"]]
    assert place == ["train", 3, "train-1-x7k2p", "gpu-node-7"], report
    assert culprit["stack"][0]["function"] == "next_batch", report
    assert Path("watch.log").read_text().count('"raised"') == 1


def main():
    dist, tools = (Path(it).resolve() for it in sys.argv[1:])
    with apart():
        install(dist)
        os.environ["PATH"] += f":{tools}"
        boot()
        check(*apply())
    print("passed")


if __name__ == "__main__":
    main()
