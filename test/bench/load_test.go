//go:build bench

package bench

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"deckhand/test/lab"
)

func BenchmarkLoad(b *testing.B) {
	count := fullNode(b)
	for _, s := range setups() {
		s.options.Config = fmt.Sprintln("maxPods:", count+10)
		measure(b, s.name, s.options, func(b *testing.B, l *lab.Lab, c *column) {
			n, pods := connect(b, l), webServers("b", count)
			n.fillAndRest(c, pods)
			if s.options.BundledRuntime { // Scrapes and probes are the agent's work.
				n.restartAndEmpty(c, pods)
				return
			}
			n.scrape(c, pods[count-1])
			n.restartAndEmpty(c, pods)
			n.probe(c, count/2)
		})
	}
	measure(b, "runtime", lab.Options{}, func(b *testing.B, l *lab.Lab, c *column) {
		starts, stops := runtimeAlone(b, l, count, 4)
		c.add("burst, all Ready, s", starts.all.Seconds())
		c.add("burst, all deleted, s", stops.all.Seconds())
	})
}

func (n *node) fillAndRest(c *column, pods []*v1.Pod) {
	time.Sleep(15 * time.Second)
	c.add("empty node, RSS, MiB", n.resident())
	c.add("empty node, agent and runtime, PSS, MiB", n.proportional(n.agentAndRuntime()...))
	pid := n.Agent.PID()
	began, before := time.Now(), n.cpu(pid)
	c.add("burst, all Ready, s", n.start(pods...).Sub(began).Seconds())
	c.add("burst, agent CPU, s", (n.cpu(pid) - before).Seconds())
	time.Sleep(20 * time.Second)
	agent, all := n.meter(pid), n.meter(n.agentAndRuntime()...)
	time.Sleep(time.Minute)
	c.add("idle, agent, millicores", agent())
	c.add("idle, agent and runtime, millicores", all())
	c.add("full node, RSS, MiB", n.resident())
	c.add("full node, agent and runtime, PSS, MiB", n.proportional(n.agentAndRuntime()...))
}

// scrape counts only the time that the requests take, since the rest is idling.
func (n *node) scrape(c *column, last *v1.Pod) {
	const rounds = 8
	var spent, spentWithRuntime time.Duration
	all := n.agentAndRuntime()
	defer n.profile("scrape")()
	for range rounds {
		beforeWithRuntime, before := n.cpu(all...), n.cpu(n.Agent.PID())
		for _, path := range []string{"metrics/resource", "metrics/cadvisor", "stats/summary"} {
			page, err := n.api.Get().Resource("nodes").Name(lab.NodeName).SubResource("proxy").Suffix(path).
				SetHeader("Accept", "*/*").DoRaw(n.b.Context())
			must(n.b, err)
			if !bytes.Contains(page, []byte(`"`+last.Name+`"`)) {
				n.b.Fatalf("/%s lacks pod %s", path, last.Name)
			}
		}
		spent += n.cpu(n.Agent.PID()) - before
		spentWithRuntime += n.cpu(all...) - beforeWithRuntime
		time.Sleep(15 * time.Second)
	}
	c.add("serving a scrape, agent CPU, ms", milliseconds(spent/rounds))
	c.add("serving a scrape, agent and runtime CPU, ms", milliseconds(spentWithRuntime/rounds))
}

func (n *node) restartAndEmpty(c *column, pods []*v1.Pod) {
	n.Agent.Kill()
	began, another := time.Now(), newPod("another", webServer)
	n.Agent.Start()
	c.add("agent restart to a new pod Ready, s", n.start(another).Sub(began).Seconds())
	began = time.Now()
	c.add("burst, all deleted, s", n.remove(append(pods, another)...).Sub(began).Seconds())
}

func httpProbe(period int32) *v1.Probe {
	return &v1.Probe{
		ProbeHandler:  v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(8080)}},
		PeriodSeconds: period, FailureThreshold: 30,
	}
}

func (n *node) probe(c *column, count int) {
	pods := webServers("p", count)
	for _, pod := range pods {
		pod.Spec.Containers[0].LivenessProbe = httpProbe(1)
	}
	n.start(pods...)
	time.Sleep(10 * time.Second)
	agent := n.meter(n.Agent.PID())
	time.Sleep(30 * time.Second)
	c.add(fmt.Sprintf("%d HTTP probes a second, agent, millicores", count), agent())
}
