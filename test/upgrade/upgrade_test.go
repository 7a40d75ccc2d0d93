//go:build upgrade

// Package upgrade upgrades a running node from the released commit, whose programs are in bin/released.
package upgrade

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

const (
	bundleDir  = "/run/containerd/containerd/io.containerd.runtime.v2.task/k8s.io"
	addressDir = "/run/containerd/addresses/deckhand0"
	// leakedLease is what a kill could leave of a sandbox under the released commit.
	leakedLease = addressDir + "/10.98.9.9"
)

const settings = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {greeting: hello}}"

// pod runs a script that can write to an emptyDir. Each of its starts adds a line to the lab's file "starts".
func pod(l *lab.Lab, name, script, containerFields, podFields string) string {
	script = "trap exit TERM; echo " + name + " >>/out/starts; " + script
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s
  volumes: [{name: out, hostPath: {path: %q}}, {name: data, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}],
  containers: [{%s name: c, image: %q, command: [sh, -c, %q],
    volumeMounts: [{name: out, mountPath: /out}, {name: data, mountPath: /data}, {name: memory, mountPath: /memory}]}]}}`,
		name, podFields, l.Dir, containerFields, lab.Image, script)
}

// startPods starts pods in each state that an upgrade must keep, and returns their names.
func startPods(l *lab.Lab, create func(name, manifest string), placement string) []string {
	const idle = "echo kept | tee /data/file /memory/file; sleep 1000 & wait"
	create("settings", settings)
	l.Static("static", pod(l, "static", idle, "securityContext: {capabilities: {add: [CAP_NET_RAW]}},", ""))
	// Its probe passes only once, so only a record can say that it is ready.
	create("server", pod(l, "server", idle, `envFrom: [{configMapRef: {name: settings}}], ports: [{containerPort: 80, hostPort: 8080}],
  resources: {limits: {cpu: 500m, memory: 64Mi}}, readinessProbe: {exec: {command: [mkdir, /data/once]}, timeoutSeconds: 30, failureThreshold: 1000},`, placement))
	create("restarted", pod(l, "restarted", "mkdir /data/once && exit 3; "+idle, "", placement))
	create("finished", pod(l, "finished", "exit 7", "", placement+"restartPolicy: Never,"))
	l.Await("restarted", "to restart", func(p *v1.Pod) bool {
		return len(p.Status.ContainerStatuses) > 0 && p.Status.ContainerStatuses[0].RestartCount == 1
	})
	l.Await("finished", "to fail", func(p *v1.Pod) bool { return p.Status.Phase == v1.PodFailed })
	for _, name := range []string{"static", "server", "restarted"} {
		l.Exec(l.Ready(name), "until [ -s /memory/file ]; do sleep 0.1; done")
	}
	return []string{"static", "server", "restarted", "finished"}
}

// describe returns all that must be the same after an upgrade.
func describe(l *lab.Lab, names []string) (lines []string) {
	for _, name := range names {
		p := l.Await(name, "to have a status", func(p *v1.Pod) bool { return len(p.Status.ContainerStatuses) > 0 })
		c := p.Status.ContainerStatuses[0]
		lines = append(lines, fmt.Sprintf("%s %s %s: %s, ready %t, restarts %d", name, p.UID, p.Status.Phase, c.ContainerID, c.Ready, c.RestartCount))
		if exit := c.State.Terminated; exit != nil {
			lines = append(lines, fmt.Sprint("exit code ", exit.ExitCode))
		} else {
			lines = append(lines, p.Status.PodIP, l.Exec(p, "cat /data/file /memory/file"))
		}
	}
	return append(lines, l.Do("cat", l.Dir+"/starts"))
}

func startNewBuild(daemon *lab.Daemon) {
	daemon.Argv[0] = filepath.Base(daemon.Argv[0])
	daemon.Start()
}

// upgrade restarts the runtime and the agent as this checkout's, in the order of the packages.
func upgrade(t *testing.T, l *lab.Lab, names []string, masquerade bool) {
	l.StartOutside()
	l.Write(leakedLease, "gone\r\neth0")
	rules := l.Do("iptables-save")
	if masquerade && !strings.Contains(rules, "-s "+l.Ready("server").Status.PodIP+"/32") || !strings.Contains(rules, "CNI-DN-") {
		t.Fatalf("the released runtime made no rules for its pods:\n%s", rules)
	}
	l.Static("job", pod(l, "job", "touch /data/began; until [ -e /out/end ]; do sleep 0.1; done", "", "restartPolicy: Never,"))
	job := l.Ready("job")
	l.Exec(job, "until [ -e /data/began ]; do sleep 0.1; done")
	before := describe(l, names)
	l.Containerd.Stop()
	l.Do("touch", l.Dir+"/end")
	l.UntilSucceeds("test", "-e", bundleDir+"/"+strings.TrimPrefix(job.Status.ContainerStatuses[0].ContainerID, "containerd://")+"/exit.json")
	startNewBuild(l.Containerd)
	l.Agent.Stop()
	startNewBuild(l.Agent)
	l.Until("the new agent's health", l.Healthy)
	job = l.Await("job", "to end", func(p *v1.Pod) bool { return p.Status.Phase == v1.PodSucceeded || p.Status.Phase == v1.PodFailed })
	if job.Status.Phase != v1.PodSucceeded {
		t.Errorf("a job that succeeded while the runtime was down has the status %v", job.Status.ContainerStatuses)
	}
	l.Do("rm", lab.Manifests+"/job.yaml")
	for range 10 { // A wrong restart may take a moment.
		if diff := cmp.Diff(before, describe(l, names)); diff != "" {
			t.Fatalf("the upgrade changed the pods (-before +after):\n%s", diff)
		}
		time.Sleep(time.Second)
	}
	checkNetwork(t, l, names, masquerade)
	server := l.Ready("server")
	l.Do("ctr", "--namespace=k8s.io", "tasks", "kill", strings.TrimPrefix(server.Status.ContainerStatuses[0].ContainerID, "containerd://"))
	l.Await("server", "to restart in its old sandbox", func(p *v1.Pod) bool {
		c := p.Status.ContainerStatuses[0]
		return c.RestartCount == 1 && c.State.Running != nil && p.Status.PodIP == server.Status.PodIP
	})
}

// checkNetwork shows that the old pods keep their addresses and rules beside a new pod.
func checkNetwork(t *testing.T, l *lab.Lab, names []string, masquerade bool) {
	l.Write(addressDir+"/last_reserved_ip.0", "") // The turn begins again, at the old pods' addresses.
	l.Static("new", pod(l, "new", "sleep 1000 & wait", "", ""))
	added := l.Ready("new")
	for _, name := range names[:3] {
		old := l.Ready(name)
		if old.Status.PodIP == added.Status.PodIP {
			t.Errorf("a new pod got %s, the address of pod %s", old.Status.PodIP, name)
		}
		if masquerade {
			l.Exec(old, "wget -qO- "+lab.Outside)
		}
	}
	server := l.Ready("server")
	l.Exec(server, "httpd -h /data </dev/null >/dev/null 2>&1")
	l.Exec(added, fmt.Sprintf("wget -qO- http://%s/file", server.Status.PodIP))
	if masquerade { // These need IP forwarding.
		l.Exec(added, fmt.Sprintf("wget -qO- %s http://%s:8080/file", lab.Outside, lab.NodeIP))
	}
	l.Do("rm", lab.Manifests+"/new.yaml")
	l.Until("the lease of no sandbox to go", func() bool {
		_, err := os.Stat(leakedLease)
		return os.IsNotExist(err)
	})
}

func awaitNothingLeft(l *lab.Lab) {
	for what, command := range map[string]string{
		"folders":    "ls " + lab.RootDir + "/pods",
		"containers": "ctr --namespace=k8s.io containers list --quiet",
		"addresses":  "find /run/containerd/addresses -name '10.*'",
		"links":      "ip -oneline link show type veth master deckhand0",
		"namespaces": "grep /netns/cni- /proc/mounts || true",
		"rules":      "iptables-save | grep -E 'CNI-(DN-)?[0-9a-f]{8}' || true",
		"cgroups":    "find /sys/fs/cgroup -type d -name 'pod*'",
	} {
		l.Until("the pods' "+what+" to go", func() bool {
			left, err := l.Try("sh", "-c", command)
			return err == nil && left == ""
		})
	}
}

func released(cluster bool, runtimeFlags ...string) lab.Options {
	return lab.Options{Cluster: cluster, BundledRuntime: true, RuntimeFlags: runtimeFlags, Programs: "bin/released"}
}

// The runtime has its defaults, so the old pods have no masquerade rules to delete.
func TestWithNoCluster(t *testing.T) {
	lab.Run(t, released(false), func(l *lab.Lab) {
		upgrade(t, l, startPods(l, l.Static, ""), false)
		l.Do("sh", "-c", "rm "+lab.Manifests+"/*")
		awaitNothingLeft(l)
	})
}

func TestInACluster(t *testing.T) {
	lab.Run(t, released(true, "--masquerade"), func(l *lab.Lab) {
		version := func() string {
			whole := l.Kubectl("get", "node", lab.NodeName, "--output=jsonpath={.status.nodeInfo.kubeletVersion}")
			kubernetes, _, _ := strings.Cut(whole, "+")
			return kubernetes
		}
		before := version()
		upgrade(t, l, startPods(l, func(_, manifest string) { l.Apply(manifest) }, "nodeName: "+lab.NodeName+","), true)
		if after := version(); after != before {
			t.Errorf("the node stood in for %s, and now for %s", before, after)
		}
		l.Do("rm", lab.Manifests+"/static.yaml")
		l.Kubectl("delete", "pod", "server", "restarted", "finished")
		awaitNothingLeft(l)
	})
}
