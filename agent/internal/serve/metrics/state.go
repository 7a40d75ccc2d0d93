package metrics

import (
	"context"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/serve/stats"
	"deckhand/volumemanager"
)

// State is a collector of the gauges that describe the node's pods and volumes
// at the moment of a scrape.
type State struct {
	CgroupV2    bool
	Pods        func() []*podstate.Snapshot
	Volumes     func() []volumemanager.Volume
	VolumeStats func(context.Context) map[types.UID][]volumemanager.VolumeStats
}

// Describe names nothing in advance, which the registry allows.
func (State) Describe(chan<- *prometheus.Desc) {}

// Collect reads the gauges.
func (s State) Collect(out chan<- prometheus.Metric) {
	version := 1.0
	if s.CgroupV2 {
		version = 2
	}
	gauge(out, "kubelet_cgroup_version", "The version of the host's cgroups.")(version)
	s.collectPods(out)
	s.collectVolumes(out)
	s.collectClaims(out)
}

// gauge returns a function that sends one series of a family.
func gauge(out chan<- prometheus.Metric, name, help string, labels ...string) func(float64, ...string) {
	family := prometheus.NewDesc(name, help, labels, nil)
	return func(value float64, labels ...string) {
		if metric, err := prometheus.NewConstMetric(family, prometheus.GaugeValue, value, labels...); err == nil { // It fails for a label that is not UTF-8.
			out <- metric
		}
	}
}

func (s State) collectPods(out chan<- prometheus.Metric) {
	logs := gauge(out, "kubelet_container_log_filesystem_used_bytes", "Space taken by a container's logs.", "uid", "namespace", "pod", "container")
	var running, mirrors float64
	var containers [podstate.Unknown + 1]float64
	desired := map[string]float64{"": 0, "true": 0}
	active := map[string]float64{"": 0, "true": 0}
	working := map[podClass]float64{}
	for _, p := range s.Pods() {
		class := classOf(p)
		working[class]++
		if class.config == "desired" {
			desired[class.static]++
			if p.Stage < podstate.Stopped {
				active[class.static]++
			}
		}
		if p.MirrorUID != "" {
			mirrors++
		}
		if p.SandboxID != "" {
			running++
		}
		for _, instance := range p.Observed.Instances {
			if !instance.Gone {
				containers[instance.State]++
			}
		}
		for name, disk := range stats.Logs(context.Background(), p) {
			logs(float64(disk.Used), string(p.Pod.UID), p.Pod.Namespace, p.Pod.Name, name)
		}
	}
	gauge(out, "kubelet_running_pods", "Pods that have a running sandbox.")(running)
	gauge(out, "kubelet_mirror_pods", "Static pods that have a mirror.")(mirrors)
	byState := gauge(out, "kubelet_running_containers", "Containers in the runtime, by state.", "container_state")
	for state, name := range [...]string{podstate.Created: "created", podstate.Running: "running", podstate.Exited: "exited", podstate.Unknown: "unknown"} {
		byState(containers[state], name)
	}
	for static := range desired {
		gauge(out, "kubelet_desired_pods", "Pods that a source wants on the node.", "static")(desired[static], static)
		gauge(out, "kubelet_active_pods", "Those of them that have not ended.", "static")(active[static], static)
	}
	byClass := gauge(out, "kubelet_working_pods", "Pods on the node, wanted or not.", "lifecycle", "config", "static")
	for _, lifecycle := range []string{"sync", "terminating", "terminated"} {
		for _, class := range []podClass{
			{lifecycle, "desired", ""}, {lifecycle, "desired", "true"}, {lifecycle, "orphan", ""}, {lifecycle, "orphan", "true"}, {lifecycle, "runtime_only", "unknown"},
		} {
			byClass(working[class], class.lifecycle, class.config, class.static)
		}
	}
}

// A podClass holds the labels of kubelet_working_pods.
type podClass struct{ lifecycle, config, static string }

func classOf(p *podstate.Snapshot) podClass {
	class := podClass{lifecycle: "sync", config: "desired"}
	if p.Stage == podstate.Stopping {
		class.lifecycle = "terminating"
	} else if p.Stage >= podstate.Stopped {
		class.lifecycle = "terminated"
	}
	if p.Checkpoint.Origin.Static() {
		class.static = "true"
	}
	deleted := p.Checkpoint.Termination != nil && p.Checkpoint.Termination.Cause == podstate.Deleted
	if p.Orphan {
		class.config, class.static = "runtime_only", "unknown"
	} else if deleted && p.Pod.DeletionTimestamp == nil { // With a timestamp, the API server still has it.
		class.config = "orphan"
	}
	return class
}

func (s State) collectVolumes(out chan<- prometheus.Metric) {
	type kind struct{ plugin, state string }
	counts := map[kind]float64{}
	for _, v := range s.Volumes() {
		if v.Plugin == "" || v.Pod == "" {
			continue
		}
		plugin := strings.TrimSuffix(v.Plugin+":"+v.Driver, ":")
		if v.Desired {
			counts[kind{plugin, "desired_state_of_world"}]++
		}
		if v.Actual == volumemanager.Mounted {
			counts[kind{plugin, "actual_state_of_world"}]++
		}
	}
	total := gauge(out, "volume_manager_total_volumes", "Pods' volumes that are wanted, and that are mounted.", "plugin_name", "state")
	for k, count := range counts {
		total(count, k.plugin, k.state)
	}
}

func (s State) collectClaims(out chan<- prometheus.Metric) {
	claims := map[api.PVCReference]volumemanager.VolumeStats{} // Pods can share one.
	for _, volumes := range s.VolumeStats(context.Background()) {
		for _, v := range volumes {
			if v.PVCRef != nil {
				claims[*v.PVCRef] = v
			}
		}
	}
	each := func(name, help string, value func(volumemanager.VolumeStats) *uint64) {
		send := gauge(out, "kubelet_volume_stats_"+name, help, "namespace", "persistentvolumeclaim")
		for claim, v := range claims {
			if n := value(v); n != nil {
				send(float64(*n), claim.Namespace, claim.Name)
			}
		}
	}
	each("capacity_bytes", "Size of a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.CapacityBytes })
	each("available_bytes", "Free space on a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.AvailableBytes })
	each("used_bytes", "Space used on a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.UsedBytes })
	each("inodes", "Inodes of a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.Inodes })
	each("inodes_free", "Free inodes on a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.InodesFree })
	each("inodes_used", "Inodes used on a claim's volume.", func(v volumemanager.VolumeStats) *uint64 { return v.InodesUsed })
	each("health_status_abnormal", "1 while its driver finds fault with a claim's volume.", func(v volumemanager.VolumeStats) *uint64 {
		if len(v.Problems) == 0 {
			return nil
		}
		return new(uint64(1))
	})
}
