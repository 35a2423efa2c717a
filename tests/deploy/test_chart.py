"""What the values render to, and which are refused."""

import re

import pytest
import yaml
from chart import CHART, VALUES, container, render, server_pod
from kubelet import arguments

import attnd
from processes import ROOT, CommandError, run


def memory_limit_mib(*values):
    resources = container(server_pod(render(*values)))["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    return int(resources["limits"]["memory"].removesuffix("Mi"))


@pytest.mark.parametrize("values", VALUES)
def test_helm_lint_finds_nothing(values):
    run("helm", "lint", "--strict", CHART, *VALUES[values])


def test_the_plain_manifests_match_the_chart():
    run(ROOT / "scripts" / "generate-manifests", "--check")


def test_the_chart_the_server_and_the_client_have_one_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == attnd.__version__
    assert run("attnd", "--version").split() == ["attnd", attnd.__version__]


def test_only_gpu_pods_ask_for_a_gpu_and_tolerate_its_taint():
    gpu = server_pod(render("default", "gpu.count=2", "gpu.resourceName=nvidia.com/mig-3g.40gb"))
    assert container(gpu)["resources"]["limits"]["nvidia.com/mig-3g.40gb"] == 2
    assert [each["key"] for each in gpu["spec"]["tolerations"]] == ["nvidia.com/mig-3g.40gb"]
    assert "--device=cuda" in container(gpu)["args"]
    assert "nvidia" not in yaml.safe_dump(render("cpu"))


def test_the_memory_limit_is_the_sum_in_the_docs():
    idle, replies, page_tables, each_device = 256, 64, 256, 256 + 200
    messages, calls, pools = 256 + 16 * 16, 256 // 8, 512 + 256
    expected = idle + messages + replies + calls + page_tables + each_device + pools
    assert memory_limit_mib("cpu") == expected


def test_the_memory_limit_follows_the_flags_and_the_gpus():
    default = memory_limit_mib("default")
    assert memory_limit_mib("cpu", "flags.max-buffer-bytes=1GiB") == memory_limit_mib("cpu") + 768
    assert memory_limit_mib("default", "flags.max-message-bytes=65MiB") == default + 16
    assert memory_limit_mib("default", "gpu.count=2") >= default + 1024
    # The pools are in the host's memory only on the CPU.
    pools = ["flags.max-queue-bytes=32GiB", "flags.cache-bytes=32GiB"]
    assert memory_limit_mib("default", *pools) == default
    assert memory_limit_mib("cpu", "flags.cache-bytes=1GiB") == memory_limit_mib("cpu") + 768
    assert memory_limit_mib("cpu", "flags.max-queue-bytes=1GiB") == memory_limit_mib("cpu") + 512


def test_the_kubelet_waits_for_the_whole_drain():
    times = ["shutdown.delaySeconds=7", "shutdown.cacheSeconds=4000", "shutdown.graceSeconds=300"]
    pod = server_pod(render("default", *times))
    assert container(pod)["lifecycle"]["preStop"]["sleep"]["seconds"] == 7
    assert {"--cache-drain-time=4000s", "--shutdown-grace=4300s"} <= set(container(pod)["args"])
    assert pod["spec"]["terminationGracePeriodSeconds"] > 4307


def test_a_pod_can_advertise_a_route_that_is_named_after_it(tmp_path):
    pod = server_pod(render("default", "advertiseAddress=$(POD_NAME).example.com:443"))
    assert "--advertise-address=attnd-0.example.com:443" in arguments(pod, {}, tmp_path)


def test_the_autoscaler_has_the_targets_that_are_set():
    def targets(*settings):
        metrics = render("everything", *settings)["HorizontalPodAutoscaler"]["spec"]["metrics"]
        return {m["pods"]["metric"]["name"]: m["pods"]["target"]["averageValue"] for m in metrics}

    assert targets("autoscaling.targetCachePercent=0") == {"attnd_queue_seconds": "50m"}
    assert targets("autoscaling.targetCachePercent=75")["attnd_cache_occupancy"] == "750m"


def test_the_autoscaler_lets_one_pod_drain_before_it_removes_the_next():
    objects = render("default", "autoscaling.enabled=true", "shutdown.cacheSeconds=900")
    (policy,) = objects["HorizontalPodAutoscaler"]["spec"]["behavior"]["scaleDown"]["policies"]
    assert (policy["type"], policy["value"]) == ("Pods", 1)
    assert policy["periodSeconds"] > server_pod(objects)["spec"]["terminationGracePeriodSeconds"]

    never = render("everything", "autoscaling.scaleDown.enabled=false")["HorizontalPodAutoscaler"]
    assert never["spec"]["behavior"]["scaleDown"]["selectPolicy"] == "Disabled"


def test_an_upgrade_leaves_the_replica_count_to_the_autoscaler():
    assert "replicas" not in render("everything")["StatefulSet"]["spec"]


def test_a_network_policy_with_no_peers_admits_only_the_test_pod():
    objects = render("default", "networkPolicy.enabled=true", "networkPolicy.clients=[]")
    (rule,) = objects["NetworkPolicy"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": objects["Pod"]["metadata"]["labels"]}}]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("replicas=3", "replicas"),
        ("tls.secret=name", "secret"),
        ("gpu.count=-1", "count"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        ("flags.max-buffer-bytes=1Gi", "max-buffer-bytes"),
        ("flags.device=cpu", "flags.device: the chart sets this flag, from gpu.count"),
        ("tls.clientCaSecretName=ca", "needs tls.secretName"),
        ("gpu.count=0", "needs flags.max-queue-bytes"),
        ("gpu.count=0,flags.max-queue-bytes=1GiB", "needs flags.cache-bytes"),
        ("flags.cache-drain-time=1m", "the chart sets this flag, from shutdown.cacheSeconds"),
        ("flags.max-message-bytes=1GiB", "max-buffer-bytes: got 2GiB, expected at least 4096MiB"),
        ("shutdown.cacheSeconds=86400", "got 86425, expected at most 86400"),
        ("flags.region-socket=/tmp/s", "the chart sets this flag, from sharedMemory.enabled"),
        ("sharedMemory.maxBytes=4Gi", "maxBytes"),
        ('sidecars=[{"name": "app"}]', "image"),
        ('sidecars=[{"name": "attnd", "image": "app"}]', "which is the server's container"),
        ('extraVolumes=[{"name": "regions"}]', "one of the chart's own volumes"),
        ('extraEnv=[{"name": "POD_IP", "value": "1"}]', "which the chart sets"),
        ('extraEnv=[{"name": "ATTND_MAX_STREAMS", "value": "1"}]', "set it in flags"),
        ('extraEnv=[{"name": "A", "value": 1}]', "extraEnv"),
        ("podManagementPolicy=Ordered", "podManagementPolicy"),
        ("advertiseAddress=no-port", "advertiseAddress"),
        ("autoscaling.targetCachePercent=100", "targetCachePercent"),
        ("autoscaling.minReplicas=9", "more than autoscaling.maxReplicas"),
        ("resources.limits.memory=1Gi", "resources.limits.memory: got 1Gi, expected at least"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, message):
    with pytest.raises(CommandError, match=re.escape(message)):
        render("default", setting)
