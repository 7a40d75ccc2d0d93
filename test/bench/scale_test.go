//go:build bench

package bench

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

// aftermath counts as part of a burst: a short one ends before its events are sent and its records saved.
const aftermath = 20 * time.Second

// BenchmarkScale fills a node whose runtime is a fake. Each pod has a ConfigMap
// of its own, a token, and a readiness and a liveness probe every 10 s.
func BenchmarkScale(b *testing.B) {
	// One small burst costs under two seconds of CPU, which is too little to compare.
	for _, size := range []struct{ pods, rounds int }{{110, 6}, {1100, 2}} {
		options := lab.Options{Cluster: true, FakeRuntime: true, Config: fmt.Sprintln("maxPods:", size.pods+samples)}
		measure(b, fmt.Sprint(size.pods), options, func(b *testing.B, l *lab.Lab, c *column) {
			n := connect(b, l)
			n.answerProbes()
			n.remove(n.startedOneByOne(c, "empty")...)
			time.Sleep(30 * time.Second)
			empty := n.resident()
			perPod := func(total float64) float64 { return total / float64(size.pods) }

			var running, starts, deletions float64
			for round := range size.rounds {
				pods := n.equipped(fmt.Sprintf("b%d-", round), size.pods)
				startCPU, startTook := n.burst(fmt.Sprint("start-", round), n.start, pods)
				if round == 0 {
					agent := n.meter(l.Agent.PID())
					time.Sleep(time.Minute)
					running = agent()
					c.add("CPU for a running pod, microcores", perPod(1000*running))
					c.add("RSS for a pod, KiB", perPod(1024*(n.resident()-empty)))
					n.remove(n.startedOneByOne(c, "full")...)
				}
				deletionCPU, deletionTook := n.burst(fmt.Sprint("deletion-", round), n.remove, pods)
				// Probes count as running. On average, half the pods run during a burst.
				start := perPod(milliseconds(startCPU) - running*(startTook/2+aftermath).Seconds())
				deletion := perPod(milliseconds(deletionCPU) - running*(deletionTook/2).Seconds())
				b.Logf("round %d: a start took %.1f ms of CPU, and a deletion %.1f", round, start, deletion)
				starts, deletions = starts+start, deletions+deletion
			}
			c.add("CPU for a pod's start, ms", starts/float64(size.rounds))
			c.add("CPU for a pod's deletion, ms", deletions/float64(size.rounds))
		})
	}
}

// burst returns the agent's CPU time for work and its aftermath, and how long the work took.
func (n *node) burst(name string, work func(...*v1.Pod) time.Time, pods []*v1.Pod) (cpu, took time.Duration) {
	defer n.profile(name)()
	before, began := n.cpu(n.Agent.PID()), time.Now()
	took = work(pods...).Sub(began)
	time.Sleep(aftermath)
	return n.cpu(n.Agent.PID()) - before, took
}

// answerProbes serves at the address that the fake runtime gives every pod.
func (n *node) answerProbes() {
	listener, err := new(net.ListenConfig).Listen(n.b.Context(), "tcp", "127.0.0.1:8080")
	must(n.b, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})}}
	server.Start()
	n.b.Cleanup(server.Close)
}

func (n *node) equipped(prefix string, count int) []*v1.Pod {
	pods := webServers(prefix, count)
	for _, pod := range pods {
		n.mountConfigMap(pod)
		pod.Spec.Containers[0].ReadinessProbe, pod.Spec.Containers[0].LivenessProbe = httpProbe(10), httpProbe(10)
	}
	return pods
}

func (n *node) startedOneByOne(c *column, when string) []*v1.Pod {
	pods := n.equipped(when, samples)
	var starts []time.Duration
	for _, pod := range pods {
		began := atRandom()
		starts = append(starts, n.start(pod).Sub(began))
	}
	c.add("one more pod, node "+when+", ms", median(starts))
	return pods
}
