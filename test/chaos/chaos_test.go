//go:build chaos

// Package chaos churns real pods while the agent and containerd are killed at random.
package chaos

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

const (
	steadyPods, churningPods = 2, 4
	// A kill comes after up to mostLives more pods have lived, so that a slow
	// machine sees as much churn as a fast one, and then after meanDelay on average.
	mostLives, meanDelay = 3, 500 * time.Millisecond
	// timeout is how long a pod may take to start, and a leak to go.
	timeout = 3 * time.Minute
)

// KILLS sets the number of kills, and AGENT another program than deckhand.
// RUNTIME=containerd takes a default containerd for the bundled runtime.
func TestKillsOfTheAgentAndTheRuntime(t *testing.T) {
	bundled := os.Getenv("RUNTIME") != "containerd"
	lab.Run(t, lab.Options{Agent: os.Getenv("AGENT"), BundledRuntime: bundled}, func(l *lab.Lab) {
		counts := run(t, l, l.Agent, l.Agent, l.Containerd)
		if counts[restarted]+counts[failed] > 0 {
			t.Error("the agent wrongly restarted or failed pods")
		}
		if bundled && counts[codeLost] > 0 {
			t.Error("the bundled runtime lost exit codes")
		}
	})
}

// The bundled runtime finishes each call, so there is no loss to excuse.
func TestKillsOfTheAgentAlone(t *testing.T) {
	lab.Run(t, lab.Options{Agent: os.Getenv("AGENT"), BundledRuntime: true}, func(l *lab.Lab) {
		if counts := run(t, l, l.Agent); counts[restarted]+counts[failed]+counts[cutOff]+counts[codeLost] > 0 {
			t.Error("pods were restarted or failed")
		}
	})
}

// run churns pods while it kills victims at random. It fails the test for a leak, and returns the pods' fates.
func run(t *testing.T, l *lab.Lab, victims ...*lab.Daemon) map[fate]int {
	kills, err := strconv.Atoi(cmp.Or(os.Getenv("KILLS"), "300"))
	if err != nil {
		t.Fatal("KILLS: ", err)
	}
	c := &churn{Lab: l, t: t}
	for range steadyPods {
		l.Ready(c.add(true))
	}
	began := time.Now()
	for range kills {
		l.Until("the agent", func() bool { return c.step(true) })
		for goal := len(c.over) + rand.N(mostLives+1); len(c.over) < goal || rand.N(meanDelay) > tick; time.Sleep(tick) {
			c.step(true)
		}
		victim := victims[rand.N(len(victims))]
		victim.Kill()
		victim.Start()
	}
	for len(c.live) > 0 {
		c.step(false)
		time.Sleep(tick)
	}
	took := time.Since(began).Round(time.Second)
	leaks, hidden := awaitNoLeaks(t, l)
	counts := c.tally()
	failedPods, restartedPods := c.harm()
	t.Logf("%d kills in %s: of %d pod lives, %d failed and %d were restarted; by cause: %v; leaks: %v; hidden by containerd: %d; the agent gave up %d times",
		kills, took, len(c.over), failedPods, restartedPods, counts, leaks, hidden, c.exits)
	if len(leaks) > 0 {
		t.Error("something leaked")
	}
	return counts
}

const tick = 100 * time.Millisecond

// A fate is how a pod fared.
type fate string

const (
	well      fate = "well"
	restarted fate = "wrongly restarted"
	failed    fate = "failed"
	// cutOff is the runtime's failure: a kill ended a start that it had begun.
	cutOff fate = "cut off"
	// codeLost is the runtime's too: a job ended while it was dead, and it reports code 255.
	codeLost fate = "exit code lost"
)

type life struct {
	name        string
	steady, job bool
	policy      v1.RestartPolicy
	born        time.Time
	fate        fate
	container   string // its id
}

// churn replaces each pod but the steady ones as soon as it has started.
type churn struct {
	*lab.Lab
	t          *testing.T
	live, over []*life
	exits      int // of the agent, by itself
}

// add makes a server or a job. Its container notes each start in a file of the pod's name.
func (c *churn) add(steady bool) string {
	n := len(c.live) + len(c.over)
	p := &life{name: fmt.Sprint("p", n), steady: steady, job: n%3 == 2, born: time.Now()}
	p.policy = []v1.RestartPolicy{v1.RestartPolicyAlways, v1.RestartPolicyNever, v1.RestartPolicyNever}[n%3]
	script := "trap exit TERM; echo >>/out/" + p.name
	if !p.job {
		script += "; sleep 100000 & wait"
	}
	c.Static(p.name, fmt.Sprintf(`# The kubelet takes a file that starts with a brace for JSON.
{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {restartPolicy: %s,
  volumes: [{name: out, hostPath: {path: %q}}, {name: memory, emptyDir: {medium: Memory}}],
  containers: [{name: c, image: %q, command: [sh, -c, %q],
    volumeMounts: [{name: out, mountPath: /out}, {name: memory, mountPath: /memory}]}]}}`, p.name, p.policy, c.Dir, lab.Image, script))
	c.live = append(c.live, p)
	return p.name
}

// step removes the pods whose fate is known, and replaces them while the churn
// goes on. It reports whether the agent answered.
func (c *churn) step(goOn bool) bool {
	if c.Agent.Revive() {
		c.exits++
	}
	var list v1.PodList
	body, err := c.Get("http://127.0.0.1:10255/pods")
	answered := err == nil && json.Unmarshal(body, &list) == nil
	c.live = slices.DeleteFunc(c.live, func(p *life) bool {
		var status v1.PodStatus
		if i := slices.IndexFunc(list.Items, func(pod v1.Pod) bool { return pod.Name == p.name+"-"+lab.NodeName }); i >= 0 {
			status = list.Items[i].Status
		}
		if p.steady && goOn {
			p.born = time.Now()
			return false
		}
		p.fate = p.judge(status)
		if p.fate == "" {
			return false
		}
		for _, c := range status.ContainerStatuses {
			p.container = strings.TrimPrefix(c.ContainerID, "containerd://")
		}
		if p.fate == failed || p.fate == restarted {
			c.t.Logf("%s: %s: %s: %v", p.name, p.fate, status.Phase, status.ContainerStatuses)
		}
		c.Do("rm", lab.Manifests+"/"+p.name+".yaml")
		c.over = append(c.over, p)
		return true
	})
	for goOn && len(c.live) < steadyPods+churningPods {
		c.add(false)
	}
	return answered
}

// judge returns "" for a pod that is yet to start, or a job that is yet to end.
func (p *life) judge(status v1.PodStatus) fate {
	var c v1.ContainerStatus
	if len(status.ContainerStatuses) > 0 {
		c = status.ContainerStatuses[0]
	}
	end := cmp.Or(c.State.Terminated, c.LastTerminationState.Terminated)
	switch {
	case end != nil && !p.steady && (end.Reason == "StartError" || end.StartedAt.Unix() <= 0 && end.Reason != "ContainerStatusUnknown"):
		return cutOff
	case c.RestartCount > 0:
		return restarted
	case p.job && end != nil && end.ExitCode == 255 && end.Reason == "Unknown":
		return codeLost
	case p.job && status.Phase == v1.PodSucceeded, !p.job && c.State.Running != nil:
		return well
	case end != nil && (!p.job || end.ExitCode != 0), status.Phase == v1.PodFailed, time.Since(p.born) > timeout:
		return failed
	}
	return ""
}

// tally counts the fates. The containers' own notes overrule the agent's word.
func (c *churn) tally() map[fate]int {
	counts := map[fate]int{restarted: 0, failed: 0, cutOff: 0}
	log := c.Containerd.Log()
	for _, p := range c.over {
		starts, _ := os.ReadFile(c.Dir + "/" + p.name)
		// If containerd dies in a start that has run the program, the container still shows as created, and is started again.
		call := `msg="StartContainer for \"` + p.container + `\"`
		if p.fate == well && len(starts) > 1 && strings.Count(log, call+`"`) >= len(starts) && strings.Count(log, call+" returns successfully") <= 1 {
			p.fate = cutOff
			c.t.Logf("%s ran in a start that containerd did not finish", p.name)
		}
		if len(starts) > 1 && (p.fate != cutOff || p.policy == v1.RestartPolicyNever) {
			p.fate = restarted
			c.t.Logf("%s ran %d times", p.name, len(starts))
		}
		counts[p.fate]++
	}
	return counts
}

// harm counts as a pod's owner would, whoever was at fault. It follows tally.
func (c *churn) harm() (failedPods, restartedPods int) {
	for _, p := range c.over {
		switch {
		case p.fate == restarted, p.fate == cutOff && p.policy == v1.RestartPolicyAlways:
			restartedPods++
		case p.fate != well:
			failedPods++
		}
	}
	return failedPods, restartedPods
}
