package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/workloads"
)

// logSource returns the pod whose log a name stands for: a workload's current pod, a pod
// of a CronJob's job, or else a past one. A name that it does not know is returned as it is.
func (s *session) logSource(name string, previous bool) (pod string, past *workloads.PastPod) {
	all, _ := s.workloads() // A node of a cluster has none.
	if status, err := all.Find(s.namespace, name); err == nil && status.Kind != "Pod" {
		// The previous instance of a container that has never restarted is in the pod that it replaced.
		if len(status.Past) > 0 && (len(status.Pods) == 0 || previous && !s.hasRestarted(status.Pods[0])) {
			return "", &status.Past[len(status.Past)-1]
		}
		if len(status.Pods) > 0 {
			return status.Pods[0], nil
		}
	}
	bare := name[strings.LastIndex(name, "/")+1:]
	for _, status := range all.Workloads {
		if status.Namespace != s.namespace {
			continue
		}
		if slices.Contains(status.Pods, bare) {
			return bare, nil
		}
		if slices.ContainsFunc(status.Jobs, func(job workloads.Job) bool { return job.Name == bare }) {
			if i := slices.IndexFunc(status.Pods, func(pod string) bool { return strings.HasPrefix(pod, bare+"-") }); i >= 0 {
				return status.Pods[i], nil
			}
		}
		for _, pod := range slices.Backward(status.Past) {
			if pod.Name == bare || pod.Job == bare {
				return "", &pod
			}
		}
	}
	return name, nil
}

// deletedPod returns a workload's pod that has been deleted, unless another pod has taken its name.
func (s *session) deletedPod(name string) *workloads.PastPod {
	all, _ := s.workloads() // A node of a cluster has none.
	for _, status := range all.Workloads {
		candidates := status.Deleted
		if !slices.Contains(status.Pods, name) {
			candidates = status.Past
		}
		for _, pod := range slices.Backward(candidates) {
			if status.Namespace == s.namespace && pod.Name == name {
				return &pod
			}
		}
	}
	return nil
}

func (s *session) hasRunningContainer(name string) bool {
	pod, _ := s.pod(name) // If it has gone, it has none.
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return slices.ContainsFunc(statuses, func(status v1.ContainerStatus) bool { return status.State.Running != nil })
}

func (s *session) hasRestarted(name string) bool {
	pod, _ := s.pod(name) // If it has gone, the request for its log says so.
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.LastTerminationState.Terminated != nil {
			return true
		}
	}
	return false
}

// openPastLog returns what is kept of a past pod's log.
func (s *session) openPastLog(pod *workloads.PastPod, request logRequest) (io.ReadCloser, error) {
	if request.timestamps || request.since > 0 {
		return nil, fmt.Errorf("pod %s has gone, and its log is kept without times; leave out --timestamps and --since", pod.Name)
	}
	text, err := get[string](s, "/admin/pastlog", url.Values{"uid": {string(pod.UID)}, "container": {cmp.Or(request.container, pod.Container)}})
	if lines := slices.Collect(strings.Lines(text)); request.tail >= 0 && request.tail < len(lines) {
		text = strings.Join(lines[len(lines)-request.tail:], "")
	}
	return io.NopCloser(strings.NewReader(text)), err
}
