package metrics

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"deckhand/cm"
)

// admissions are the series of the kubelet's CPU, memory, topology and DRA managers.
type admissions struct {
	rejections, aligned, misaligned  *prometheus.CounterVec
	cpuRequests, cpuErrors           prometheus.Counter
	memoryRequests, memoryErrors     prometheus.Counter
	topologyRequests, topologyErrors prometheus.Counter
	topologyTimes                    prometheus.Observer
	claimTimes, driverTimes          *prometheus.HistogramVec
}

func newAdmissions(f factory) *admissions {
	counter := func(name, help string) prometheus.Counter { return f.counter(name, help).WithLabelValues() }
	draBuckets := prometheus.ExponentialBucketsRange(.1, 40, 15)
	a := &admissions{
		rejections:       f.counter("kubelet_admission_rejections_total", "Pods that were not admitted.", "reason"),
		cpuRequests:      counter("kubelet_cpu_manager_pinning_requests_total", "Containers that asked for exclusive CPUs."),
		cpuErrors:        counter("kubelet_cpu_manager_pinning_errors_total", "Pods rejected for lack of exclusive CPUs."),
		memoryRequests:   counter("kubelet_memory_manager_pinning_requests_total", "Containers that asked for memory on chosen NUMA nodes."),
		memoryErrors:     counter("kubelet_memory_manager_pinning_errors_total", "Pods rejected for lack of such memory."),
		topologyRequests: counter("kubelet_topology_manager_admission_requests_total", "Pods that were admitted or rejected."),
		topologyErrors:   counter("kubelet_topology_manager_admission_errors_total", "Pods rejected since their resources could not be aligned."),
		aligned:          f.counter("kubelet_container_aligned_compute_resources_count", "Containers and pods whose resources keep within a boundary.", "scope", "boundary"),
		misaligned:       f.counter("kubelet_container_aligned_compute_resources_failure_count", "Pods rejected since their resources could not.", "scope", "boundary"),
		topologyTimes: f.histogram("kubelet_topology_manager_admission_duration_ms", "Milliseconds taken to decide on a pod's admission.",
			prometheus.ExponentialBuckets(.05, 2, 15)).WithLabelValues(),
		claimTimes: f.histogram("dra_operations_duration_seconds", "Time taken to prepare or unprepare a pod's claims.", draBuckets, "operation_name", "is_error"),
		driverTimes: f.histogram("dra_grpc_operations_duration_seconds", "Time taken by calls to DRA drivers.", draBuckets,
			"driver_name", "method_name", "grpc_status_code"),
	}
	a.claimTimes.WithLabelValues("PrepareResources", "false") // The kubelet has it on a node with no claims too.
	for _, series := range []*prometheus.CounterVec{a.aligned, a.misaligned} {
		series.WithLabelValues(cm.ScopePod, cm.BoundaryNode)
		for _, boundary := range []string{cm.BoundaryCore, cm.BoundaryCache, cm.BoundaryNode} {
			series.WithLabelValues(cm.ScopeContainer, boundary)
		}
	}
	return a
}

// An Admission is the decision on one new pod.
type Admission struct {
	// PinnedCPUs and PinnedMemory count its containers that ask for those.
	PinnedCPUs, PinnedMemory int
	Alignments               []cm.Alignment // those that it got, or was rejected for
	Rejection                *cm.Rejection  // nil if it was admitted
	Took                     time.Duration
}

// ObserveAdmission counts a decision.
func (a *admissions) ObserveAdmission(decision Admission) {
	a.cpuRequests.Add(float64(decision.PinnedCPUs))
	a.memoryRequests.Add(float64(decision.PinnedMemory))
	a.topologyRequests.Inc()
	a.topologyTimes.Observe(decision.Took.Seconds() * 1000)
	rejection := decision.Rejection
	series := a.misaligned
	if rejection == nil {
		series = a.aligned
	}
	for _, alignment := range decision.Alignments {
		series.WithLabelValues(alignment.Scope, alignment.Boundary).Inc()
	}
	if rejection == nil {
		return
	}
	reason := rejection.Reason
	if strings.HasPrefix(reason, "OutOf") && (strings.Contains(reason, "/") || strings.Contains(reason, v1.ResourceHugePagesPrefix)) {
		reason = "OutOfExtendedResources" // A pod chooses such a name, so it must not become a label.
	}
	a.rejections.WithLabelValues(reason).Inc()
	switch {
	case reason == "TopologyAffinityError":
		a.topologyErrors.Inc()
	case rejection.Unpinned == v1.ResourceCPU:
		a.cpuErrors.Inc()
	case rejection.Unpinned == v1.ResourceMemory:
		a.memoryErrors.Inc()
	}
}

// ObserveClaims records one attempt to prepare or to unprepare a pod's claims.
func (a *admissions) ObserveClaims(prepare bool, took time.Duration, err error) {
	operation := "UnprepareResources"
	if prepare {
		operation = "PrepareResources"
	}
	a.claimTimes.WithLabelValues(operation, strconv.FormatBool(err != nil)).Observe(took.Seconds())
}

// ObserveDriverCall records a call to a DRA driver.
func (a *admissions) ObserveDriverCall(driver, method string, took time.Duration, err error) {
	a.driverTimes.WithLabelValues(driver, method, status.Code(err).String()).Observe(took.Seconds())
}

// Resources is a collector of what pods hold at the moment of a scrape.
type Resources struct {
	// Started is closed once Manager may be called.
	Started <-chan struct{}
	Manager interface {
		Pools() cm.Pools
		Overview() cm.Overview
		CountByNode(cpus []int) map[int]int
	}
}

// Describe names nothing in advance, which the registry allows.
func (Resources) Describe(chan<- *prometheus.Desc) {}

// Collect reads the gauges.
func (r Resources) Collect(out chan<- prometheus.Metric) {
	select {
	case <-r.Started:
	default:
		return
	}
	overview := r.Manager.Overview()
	var shared int
	var exclusive []int
	if pool := r.Manager.Pools().CPUs; len(pool) > 0 { // Both are zero without the static policy.
		shared = len(slices.DeleteFunc(slices.Clone(overview.SharedCPUs), func(cpu int) bool { return slices.Contains(overview.ReservedCPUs, cpu) }))
		exclusive = slices.DeleteFunc(slices.Clone(pool), func(cpu int) bool { return slices.Contains(overview.SharedCPUs, cpu) })
	}
	gauge(out, "kubelet_cpu_manager_shared_pool_size_millicores", "CPUs that are not reserved, and that no container has to itself.")(float64(1000 * shared))
	gauge(out, "kubelet_cpu_manager_exclusive_cpu_allocation_count", "CPUs that a container has to itself.")(float64(len(exclusive)))
	byNode := gauge(out, "kubelet_cpu_manager_allocation_per_numa", "CPUs that a container has to itself, by NUMA node.", "numa_node")
	for node, count := range r.Manager.CountByNode(exclusive) {
		byNode(float64(count), strconv.Itoa(node))
	}

	claims := map[string]float64{"<any>": float64(len(overview.Claims))}
	for _, claim := range overview.Claims {
		for _, driver := range claim.Drivers {
			claims[driver]++
		}
	}
	inUse := gauge(out, "dra_resource_claims_in_use", "ResourceClaims that pods on the node use.", "driver_name")
	for driver, count := range claims {
		inUse(count, driver)
	}
}
