package metrics

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"deckhand/agent/internal/host/health"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/workloads"
	"deckhand/cm"
	"deckhand/internal/release"
	"deckhand/prober"
	"deckhand/volumemanager"
)

func scrape(t *testing.T, m *Metrics, path string, lines ...string) string {
	t.Helper()
	reply := httptest.NewRecorder()
	m.Handlers()[path].ServeHTTP(reply, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
	for _, line := range lines {
		if !strings.Contains(reply.Body.String(), "\n"+line+"\n") {
			t.Errorf("%s lacks the line %s", path, line)
		}
	}
	return reply.Body.String()
}

func newPod() *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "p", UID: "u", CreationTimestamp: metav1.NewTime(time.Now().Add(-time.Second)),
			Annotations: map[string]string{podstate.AnnotationSeen: time.Now().Format(time.RFC3339Nano)}},
		Spec: v1.PodSpec{InitContainers: []v1.Container{{Name: "init"}}, Containers: []v1.Container{{Name: "c"}}},
	}
}

func start(m *Metrics, pod *v1.Pod) {
	act := func(action podstate.ActionKind, container string, from, to time.Duration, failure string) {
		var err error
		if failure != "" {
			err = errors.New(failure)
		}
		m.ObserveAction(pod, podstate.TimelineEvent{What: string(action), Container: container, At: time.Now().Add(from * time.Second), Took: (to - from) * time.Second, Error: failure}, err)
	}
	act(podstate.MountVolumes, "", 1, 2, "")
	act(podstate.RunSandbox, "", 2, 3, "no address")
	act(podstate.RunSandbox, "", 4, 5, "")
	act(podstate.PullImage, "init", 1, 8, "")
	act(podstate.PullImage, "c", 1, 10, "")
	act(podstate.StartContainer, "init", 8, 9, "")
	act(podstate.StartContainer, "c", 20, 22, "")
	act(podstate.StartContainer, "c", 50, 51, "")
}

func TestAPodsFirstStartIsTimedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New("n", release.Oldest(), false)
		start(m, newPod())
		const stage = "deckhand_pod_start_stage_duration_seconds_sum"
		scrape(t, m, "/metrics", stage+`{stage="admission"} 1`, stage+`{stage="volumes"} 1`, stage+`{stage="sandbox"} 3`, stage+`{stage="images"} 9`,
			stage+`{stage="init"} 12`, stage+`{stage="containers"} 2`, "kubelet_pod_start_duration_seconds_count 1",
			"kubelet_pod_start_duration_seconds_sum 22", "kubelet_pod_start_total_duration_seconds_sum 23", "kubelet_pod_start_sli_duration_seconds_sum 8",
			"kubelet_started_pods_total 2", "kubelet_started_pods_errors_total 1", `kubelet_started_containers_total{container_type="container"} 2`)
	})
}

func TestExitsAndUserNamespacesAreCounted(t *testing.T) {
	m, pod := New("n", release.Oldest(), false), newPod()
	start(m, pod)
	scrape(t, m, "/metrics", "kubelet_started_user_namespaced_pods_total 0", "kubelet_started_user_namespaced_pods_errors_total 0")
	pod.Spec.HostUsers = new(false)
	start(m, pod)
	m.ObserveAction(pod, podstate.TimelineEvent{What: string(podstate.StartContainer), Container: "c", Error: "no such command"}, podstate.Waitf(podstate.RunContainerError, "no such command"))
	m.ObserveExit(pod, &podstate.Instance{Name: "c", ExitCode: 139, Reason: "Error"})
	scrape(t, m, "/metrics", "kubelet_started_user_namespaced_pods_total 2", "kubelet_started_user_namespaced_pods_errors_total 2",
		`kubelet_started_containers_errors_total{code="RunContainerError",container_type="container"} 1`,
		`kubelet_terminated_containers_total{container_type="container",exit_code="139",reason="Error"} 1`)
}

func TestAPodFromBeforeTheAgentIsNotTimed(t *testing.T) {
	m, pod := New("n", release.Oldest(), false), newPod()
	pod.Status.StartTime = new(metav1.NewTime(time.Now().Add(-time.Hour)))
	start(m, pod)
	scrape(t, m, "/metrics", "kubelet_pod_start_duration_seconds_count 0")
}

func TestRemovedPodLeavesNoSeries(t *testing.T) {
	m, pod := New("n", release.Oldest(), false), newPod()
	start(m, pod)
	m.ObserveProbe(pod, "c", prober.Liveness, prober.Failed, time.Second)
	scrape(t, m, "/metrics/probes", `prober_probe_total{container="c",namespace="ns",pod="p",pod_uid="u",probe_type="Liveness",result="failed"} 1`)
	m.PodRemoved(&podstate.Snapshot{Pod: pod})
	if text := scrape(t, m, "/metrics/probes"); strings.Contains(text, "prober_") || len(m.pods) > 0 {
		t.Errorf("%d pods are kept, and the page is\n%s", len(m.pods), text)
	}
}

func TestCallsAndChecksHaveTheKubeletsNames(t *testing.T) {
	m := New("n", release.Oldest(), false)
	m.ObserveRuntimeCall("/runtime.v1.RuntimeService/PodSandboxStatus", time.Second, nil)
	m.ObserveRuntimeCall("/runtime.v1.ImageService/ImageFsInfo", time.Second, errors.ErrUnsupported)
	scrape(t, m, "/metrics", `kubelet_runtime_operations_total{operation_type="podsandbox_status"} 1`,
		`kubelet_runtime_operations_errors_total{operation_type="image_fs_info"} 1`)
	m.ObservePodResourcesCall("/v1alpha1.PodResourcesLister/List", nil)
	m.ObservePodResourcesCall("/v1.PodResourcesLister/GetAllocatableResources", nil)
	m.ObservePodResourcesCall("/v1.PodResourcesLister/Get", errors.ErrUnsupported)
	const calls = "kubelet_pod_resources_endpoint_"
	scrape(t, m, "/metrics", calls+`requests_total{server_api_version="v1"} 2`, calls+`requests_list{server_api_version="v1alpha1"} 1`,
		calls+`requests_get_allocatable{server_api_version="v1"} 1`, calls+`errors_get{server_api_version="v1"} 1`)
	m.ObserveHealthCheck(health.Result{Name: "syncloop", Err: errors.ErrUnsupported})
	scrape(t, m, "/metrics/slis", `kubernetes_healthcheck{name="syncloop",type="healthz"} 0`,
		`kubernetes_healthchecks_total{name="syncloop",status="error",type="healthz"} 1`)
}

func TestAClaimThatPodsShareHasOneSeries(t *testing.T) {
	m := New("n", release.Oldest(), false)
	claim := []volumemanager.VolumeStats{{Problems: []string{"worn"}, VolumeStats: api.VolumeStats{
		PVCRef: &api.PVCReference{Namespace: "ns", Name: "data"}, FsStats: api.FsStats{UsedBytes: new(uint64(7))},
	}}}
	m.Register(State{
		Pods: func() []*podstate.Snapshot { return nil }, Volumes: func() []volumemanager.Volume { return nil },
		VolumeStats: func(context.Context) map[types.UID][]volumemanager.VolumeStats {
			return map[types.UID][]volumemanager.VolumeStats{"a": claim, "b": claim}
		},
	})
	const labels = `{namespace="ns",persistentvolumeclaim="data"}`
	text := scrape(t, m, "/metrics", "kubelet_volume_stats_used_bytes"+labels+" 7", "kubelet_volume_stats_health_status_abnormal"+labels+" 1")
	if count := strings.Count(text, labels); count != 2 {
		t.Errorf("the claim has %d series, want those two", count)
	}
}

func TestAPodWhoseManifestHasGoneIsWorkingButNotDesired(t *testing.T) {
	static, deleted := podstate.Origin{Source: podstate.FromFile}, &podstate.Termination{Cause: podstate.Deleted}
	terminating := newPod()
	terminating.DeletionTimestamp = new(metav1.Now())
	pods := []*podstate.Snapshot{
		{Pod: newPod(), Stage: podstate.Active, Checkpoint: podstate.Checkpoint{Origin: static}},
		{Pod: newPod(), Stage: podstate.Stopping, Checkpoint: podstate.Checkpoint{Origin: static, Termination: deleted}},
		{Pod: terminating, Stage: podstate.Stopped, Checkpoint: podstate.Checkpoint{Origin: podstate.Origin{Source: podstate.FromAPI}, Termination: deleted}},
		{Pod: newPod(), Stage: podstate.Stopping, Orphan: true},
	}
	m := New("n", release.Oldest(), false)
	m.Register(State{
		Pods: func() []*podstate.Snapshot { return pods }, Volumes: func() []volumemanager.Volume { return nil },
		VolumeStats: func(context.Context) map[types.UID][]volumemanager.VolumeStats { return nil },
	})
	scrape(t, m, "/metrics", `kubelet_desired_pods{static="true"} 1`, `kubelet_desired_pods{static=""} 1`, `kubelet_active_pods{static=""} 0`,
		`kubelet_working_pods{config="desired",lifecycle="sync",static="true"} 1`,
		`kubelet_working_pods{config="orphan",lifecycle="terminating",static="true"} 1`,
		`kubelet_working_pods{config="desired",lifecycle="terminated",static=""} 1`,
		`kubelet_working_pods{config="runtime_only",lifecycle="terminating",static="unknown"} 1`,
		`kubelet_working_pods{config="orphan",lifecycle="sync",static=""} 0`)
}

func TestHistogramsHaveNativeBucketsOnlyIfAsked(t *testing.T) {
	for _, native := range []bool{false, true} {
		m := New("n", release.Newest(), native)
		m.ObserveProbe(newPod(), "c", prober.Liveness, prober.Successful, time.Second)
		m.ObserveCgroupOperation("create", time.Second)
		families, err := prometheus.Gatherers{m.main, m.probes.registry}.Gather()
		observed := 0
		for _, family := range families {
			if h := family.GetMetric()[0].GetHistogram(); h.GetSampleCount() > 0 {
				observed++
				if len(h.GetPositiveSpan()) > 0 != native || len(h.GetBucket()) == 0 {
					t.Errorf("native: %t, yet %s is %v", native, family.GetName(), h)
				}
			}
		}
		if observed != 2 {
			t.Errorf("found %d histograms: %v", observed, err)
		}
	}
}

func TestARejectionIsCountedForTheManagerThatCausedIt(t *testing.T) {
	m := New("n", release.Oldest(), false)
	for _, rejection := range []*cm.Rejection{
		nil, {Reason: "TopologyAffinityError"}, {Reason: "SMTAlignmentError", Unpinned: v1.ResourceCPU}, {Reason: "OutOfa.test/x"}, {Reason: "OutOfa.test/y"},
	} {
		m.ObserveAdmission(Admission{PinnedCPUs: 2, Rejection: rejection})
	}
	scrape(t, m, "/metrics", "kubelet_cpu_manager_pinning_requests_total 10", "kubelet_cpu_manager_pinning_errors_total 1",
		"kubelet_memory_manager_pinning_errors_total 0", "kubelet_topology_manager_admission_requests_total 5",
		"kubelet_topology_manager_admission_errors_total 1", `kubelet_admission_rejections_total{reason="OutOfExtendedResources"} 2`)
}

// pinnedNode has six CPUs, of which one is reserved and two are pinned.
type pinnedNode struct{}

func (pinnedNode) Pools() cm.Pools                    { return cm.Pools{CPUs: []int{0, 1, 2, 3, 4, 5}} }
func (pinnedNode) CountByNode(cpus []int) map[int]int { return map[int]int{0: len(cpus)} }
func (pinnedNode) Overview() cm.Overview {
	return cm.Overview{ReservedCPUs: []int{0}, SharedCPUs: []int{0, 1, 4, 5}}
}

func TestTheSharedPoolsSizeLeavesOutReservedCPUs(t *testing.T) {
	m, started := New("n", release.Oldest(), false), make(chan struct{})
	close(started)
	m.Register(Resources{Started: started, Manager: pinnedNode{}})
	scrape(t, m, "/metrics", "kubelet_cpu_manager_shared_pool_size_millicores 3000", "kubelet_cpu_manager_exclusive_cpu_allocation_count 2")
}

func TestTroublesAreCountedByCause(t *testing.T) {
	pod := func(name string, termination *podstate.Termination) *podstate.Snapshot {
		s := &podstate.Snapshot{Pod: newPod(), Stage: podstate.Active, Waits: map[string]podstate.Wait{"c": {Reason: podstate.ErrImagePull}}}
		s.Pod.Name, s.Pod.Status.ContainerStatuses = name, []v1.ContainerStatus{{Name: "c", RestartCount: 4}}
		if termination != nil {
			s.Stage, s.Checkpoint.Termination = podstate.Stopping, termination
		}
		return s
	}
	pods := func() []*podstate.Snapshot {
		return []*podstate.Snapshot{
			pod("a", nil), pod("b", nil), pod("evicted", &podstate.Termination{Cause: podstate.Disrupted}), pod("overdue", &podstate.Termination{Cause: podstate.Deleted}),
			pod("in-grace", &podstate.Termination{Cause: podstate.Deleted, Deadline: time.Now().Add(time.Hour)}),
		}
	}
	m := New("n", release.Oldest(), false)
	m.Register(Troubles{Pods: pods, AllPods: pods, Standalone: true, BadManifests: func() int { return 3 }, Workloads: func(context.Context) (workloads.Overview, error) {
		return workloads.Overview{Workloads: []workloads.Status{{Kind: "Job", Name: "retrying", Failing: "once"}, {Kind: "CronJob", Name: "backup", Failing: "always"}}}, nil
	}})
	text := scrape(t, m, "/metrics", `deckhand_stuck_pods{cause="Image"} 2`, `deckhand_stuck_pods{cause="Terminating"} 1`, `deckhand_stuck_pods{cause="Crashed"} 0`,
		"deckhand_bad_manifests 3", `deckhand_pod_ready{namespace="ns",pod="a"} 0`, `deckhand_container_restarts_total{container="c",namespace="ns",pod="a"} 4`,
		`deckhand_job_failed{kind="Job",name="retrying",namespace=""} 0`, `deckhand_job_failed{kind="CronJob",name="backup",namespace=""} 1`)
	if strings.Contains(text, "EndedByNode") {
		t.Error("a pod that has ended counts as stuck")
	}
}

func TestSELinuxLabelsAreCountedByDriverAndAccessMode(t *testing.T) {
	m := New("n", release.Oldest(), false)
	pv := &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{AccessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteMany}}}
	pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: "d"}
	for outcome := range volumemanager.LabelMixedInPod + 1 {
		m.ObserveVolumeLabel(outcome, pv)
	}
	const prefix, labels = "volume_manager_selinux_", `_total{access_mode="RWX",volume_plugin="kubernetes.io/csi/d"} 1`
	scrape(t, m, "/metrics", prefix+"volumes_admitted"+labels, prefix+"volume_context_mismatch_errors"+labels,
		prefix+"volume_context_mismatch_warnings"+labels, prefix+`pod_context_mismatch_warnings_total{access_mode="RWX"} 1`)
}
