package metrics

import (
	"path"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// podResourcesCalls counts the calls to the pod resources API. The kubelet has a series for each method.
type podResourcesCalls struct {
	all              *prometheus.CounterVec
	byMethod, failed map[string]*prometheus.CounterVec
}

func newPodResourcesCalls(f factory) *podResourcesCalls {
	counter := func(suffix, help string) *prometheus.CounterVec {
		return f.counter("kubelet_pod_resources_endpoint_"+suffix, help, "server_api_version")
	}
	c := &podResourcesCalls{
		all:      counter("requests_total", "Calls to the pod resources API."),
		byMethod: map[string]*prometheus.CounterVec{}, failed: map[string]*prometheus.CounterVec{},
	}
	for method, suffix := range map[string]string{"List": "list", "Get": "get", "GetAllocatableResources": "get_allocatable"} {
		c.byMethod[method] = counter("requests_"+suffix, "Calls of "+method+" in the pod resources API.")
		c.failed[method] = counter("errors_"+suffix, "Calls of "+method+" in the pod resources API that failed.")
	}
	return c
}

// ObservePodResourcesCall counts a call, such as /v1.PodResourcesLister/List.
func (c *podResourcesCalls) ObservePodResourcesCall(fullMethod string, err error) {
	version, _, _ := strings.Cut(strings.TrimPrefix(fullMethod, "/"), ".")
	method := path.Base(fullMethod)
	c.all.WithLabelValues(version).Inc()
	if calls, known := c.byMethod[method]; known { // A later API may have more.
		calls.WithLabelValues(version).Inc()
		if err != nil {
			c.failed[method].WithLabelValues(version).Inc()
		}
	}
}
