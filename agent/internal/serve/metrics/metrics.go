// Package metrics serves the agent's metrics about its own work: /metrics,
// /metrics/probes and /metrics/slis. Names and labels are the kubelet's, since
// dashboards and alerts query them. Deckhand's own names begin with "deckhand_".
//
// The parts of the agent report through the Observe methods of [Metrics], which
// are safe for concurrent use and do no I/O. [State] is read at each scrape.
package metrics

import (
	"net/http"
	"runtime"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/release"
)

// Metrics holds the series of one agent.
type Metrics struct {
	*operations
	*podStarts
	*admissions
	*podResourcesCalls
	*probes
	*healthChecks
	*volumeLabels
	main *prometheus.Registry
}

// New returns metrics with nothing counted yet. With native, each histogram also has
// native buckets, for a scraper that asks for protobuf.
func New(nodeName string, standsInFor release.Release, native bool) *Metrics {
	main := prometheus.NewRegistry()
	main.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	f := factory{Factory: promauto.With(main), native: native}
	f.NewGauge(prometheus.GaugeOpts{Name: "kubelet_node_name", Help: "The node's name, as a label.", ConstLabels: prometheus.Labels{"node": nodeName}}).Set(1)
	major, minor, _ := strings.Cut(standsInFor.String(), ".")
	f.NewGauge(prometheus.GaugeOpts{Name: "kubernetes_build_info", Help: "The agent's version, as labels.", ConstLabels: prometheus.Labels{
		"git_version": standsInFor.Version(), "major": major, "minor": minor,
		"go_version": runtime.Version(), "compiler": runtime.Compiler, "platform": runtime.GOOS + "/" + runtime.GOARCH,
	}}).Set(1)
	return &Metrics{
		operations: newOperations(f), podStarts: newPodStarts(f), admissions: newAdmissions(f), podResourcesCalls: newPodResourcesCalls(f),
		probes: newProbes(native), healthChecks: newHealthChecks(), volumeLabels: newVolumeLabels(f), main: main,
	}
}

// Register adds series to /metrics. It panics if a name is taken.
func (m *Metrics) Register(more ...prometheus.Collector) { m.main.MustRegister(more...) }

// PodRemoved deletes the series of a pod that has been removed.
func (m *Metrics) PodRemoved(s *podstate.Snapshot) {
	m.podStarts.forget(s.Pod.UID)
	m.probes.forget(s.Pod)
}

// Handlers returns the endpoints by path.
func (m *Metrics) Handlers() map[string]http.Handler {
	serve := func(r *prometheus.Registry) http.Handler {
		return promhttp.HandlerFor(r, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
	}
	return map[string]http.Handler{"/metrics": serve(m.main), "/metrics/probes": serve(m.probes.registry), "/metrics/slis": serve(m.healthChecks.registry)}
}

// A factory makes series in one registry.
type factory struct {
	promauto.Factory
	native bool // histograms have native buckets too
}

func (f factory) counter(name, help string, labels ...string) *prometheus.CounterVec {
	return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (f factory) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	options := prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}
	if f.native {
		options.NativeHistogramBucketFactor = 1.1
		options.NativeHistogramMaxBucketNumber = 160
	}
	return f.NewHistogramVec(options, labels)
}

// startTime adds the series by which a scraper detects that counters were reset.
func (f factory) startTime() {
	f.NewGauge(prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the agent started, in Unix time."}).SetToCurrentTime()
}
