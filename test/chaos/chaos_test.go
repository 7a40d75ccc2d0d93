//go:build chaos

// Package chaos churns real pods while the agent and containerd are killed at random.
package chaos

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

const steadyPods, churningPods = 3, 3

// manifest is a pod that notes each start of its container in a file of its name.
func manifest(l *lab.Lab, name string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %[1]s}, spec: {restartPolicy: Never,
  volumes: [{name: out, hostPath: {path: %[2]q}}, {name: memory, emptyDir: {medium: Memory}}],
  containers: [{name: c, image: %[3]q, command: [sh, -c, "trap exit TERM; echo >>/out/%[1]s; sleep 100000 & wait"],
    volumeMounts: [{name: out, mountPath: /out}, {name: memory, mountPath: /memory}]}]}}`, name, l.Dir, lab.Image)
}

// tally sorts pods by how they fared. A start that a kill cut off inside the
// runtime is the runtime's failure, and is counted apart.
type tally struct{ lives, restarted, failed, cutOff int }

func (c *tally) count(l *lab.Lab, name string) {
	pod := l.Await(name, "to have started", func(pod *v1.Pod) bool { return pod.Status.Phase != "" && pod.Status.Phase != v1.PodPending })
	starts, _ := os.ReadFile(l.Dir + "/" + name) // It may not have got that far.
	c.lives++
	switch end := pod.Status.ContainerStatuses[0].State.Terminated; {
	case len(starts) > 1 || pod.Status.ContainerStatuses[0].RestartCount > 0:
		c.restarted++
	case end != nil && (end.Reason == "StartError" || end.StartedAt.IsZero()):
		c.cutOff++
	case end != nil:
		c.failed++
		fmt.Printf("%s ended as %+v\n", name, end)
	}
}

// KILLS sets the number of kills, and AGENT another program than deckhand.
func TestChaos(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		kills, err := strconv.Atoi(cmp.Or(os.Getenv("KILLS"), "300"))
		if err != nil {
			t.Fatal("KILLS: ", err)
		}
		l.Agent.Stop()
		l.Agent.Argv[0] = cmp.Or(os.Getenv("AGENT"), l.Agent.Argv[0])
		l.Agent.Start()
		var counts tally
		var live []string
		for i := range steadyPods + kills {
			live = append(live, fmt.Sprint("p", i))
			if l.Static(live[len(live)-1], manifest(l, live[len(live)-1])); i < steadyPods {
				l.Ready(live[i])
				continue
			}
			if len(live) > steadyPods+churningPods {
				counts.count(l, live[steadyPods])
				l.Do("rm", lab.Manifests+"/"+live[steadyPods]+".yaml")
				live = append(live[:steadyPods], live[steadyPods+1:]...)
			}
			time.Sleep(rand.N(time.Second))
			victim := []*lab.Daemon{l.Agent, l.Agent, l.Containerd}[rand.N(3)]
			victim.Kill()
			victim.Start()
		}
		for _, name := range live {
			counts.count(l, name)
			l.Do("rm", lab.Manifests+"/"+name+".yaml")
		}
		leaks := awaitNoLeaks(l)
		t.Logf("%d kills: %+v, leaks %v", kills, counts, leaks)
		if counts.restarted+counts.failed+len(leaks) > 0 {
			t.Fail()
		}
	})
}

// awaitNoLeaks returns how much of each kind is still there after two minutes.
func awaitNoLeaks(l *lab.Lab) map[string]int {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(time.Second) {
		leaks := map[string]int{}
		for kind, command := range map[string]string{
			"mounts":    "grep " + lab.RootDir + "/pods/ /proc/mounts",
			"cgroups":   "find /sys/fs/cgroup -type d -name 'pod*'",
			"sandboxes": "ctr --namespace=k8s.io containers list --quiet",
			"addresses": "find /var/lib/cni/networks -name '10.*'",
			"folders":   "find " + lab.RootDir + "/pods /var/log/pods -mindepth 1 -maxdepth 1",
		} {
			if found := l.Do("sh", "-c", command+" || true"); found != "" {
				leaks[kind] = strings.Count(found, "\n") + 1
			}
		}
		if len(leaks) == 0 || time.Now().After(deadline) {
			return leaks
		}
	}
}
