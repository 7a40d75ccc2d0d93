//go:build root

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

const bundles = "/run/containerd/containerd/io.containerd.runtime.v2.task/k8s.io/"

// sandboxProcess returns the id and the name of the process that holds a pod's namespaces.
func sandboxProcess(l *lab.Lab, pod *v1.Pod) (pid, name string) {
	pid = l.Do("sh", "-c", "cat "+bundles+"$(cat "+bundles+containerOf(pod)+"/sandbox)/init.pid")
	return pid, l.Do("cat", "/proc/"+pid+"/comm")
}

// shimOf returns the id of the shim whose child is a container's or a sandbox's first process.
func shimOf(l *lab.Lab, pid string) string {
	return l.Do("awk", "/^PPid/ {print $2}", "/proc/"+pid+"/status")
}

func ociRuntimeOf(l *lab.Lab, pod *v1.Pod) string {
	return filepath.Base(l.Do("cat", bundles+containerOf(pod)+"/runtime"))
}

func restartedOnce(l *lab.Lab, name string) *v1.Pod {
	return l.Await(name, "to run again", func(pod *v1.Pod) bool {
		c := pod.Status.ContainerStatuses
		return len(c) > 0 && c[0].RestartCount == 1 && c[0].Ready
	})
}

func awaitNoShims(l *lab.Lab) {
	l.Until("the shims, their sockets and the holders to go", func() bool {
		return l.Do("sh", "-c", "ls /run/containerd/s "+bundles+" | grep -v '^/\\|^$'; grep -lx 'pod-holder\\|containerd-shim' /proc/[0-9]*/comm; true") == ""
	})
}

func TestAPodWithAHolderHasTheNamespacesOfOneWithAPauseContainer(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true}, func(l *lab.Lab) {
		const kinds = "for kind in net uts ipc pid; do readlink /proc/self/ns/$kind; done"
		hosts := strings.Fields(l.Do("sh", "-c", kinds))
		const sysctl = "securityContext: {sysctls: [{name: net.ipv4.tcp_keepalive_time, value: '77'}]}, hostname: named"
		for name, tc := range map[string]struct {
			fields, process string
			ofHost          []bool // net, uts, ipc, pid
		}{
			"plain":   {sysctl, "pod-holder", []bool{false, false, false, false}},
			"host":    {"hostNetwork: true, hostIPC: true", "pod-holder", []bool{true, true, true, false}},
			"hostpid": {sysctl + ", hostPID: true", "pause", []bool{false, false, false, true}},
			"shared":  {sysctl + ", shareProcessNamespace: true", "pause", []bool{false, false, false, false}},
		} {
			l.Static(name, manifest(l, name, "trap exit TERM; "+idle, "", tc.fields))
			pod := l.Ready(name)
			pid, process := sandboxProcess(l, pod)
			if process != tc.process {
				t.Errorf("%s: the sandbox runs %s, want %s", name, process, tc.process)
			}
			for i, namespace := range strings.Fields(l.Exec(pod, kinds)) {
				kind, _, _ := strings.Cut(namespace, ":")
				if (namespace == hosts[i]) != tc.ofHost[i] {
					t.Errorf("%s: it has %s, and the host %s", name, namespace, hosts[i])
				}
				if held := l.Do("readlink", "/proc/"+pid+"/ns/"+kind); kind != "pid" && held != namespace {
					t.Errorf("%s: it has %s, and its sandbox %s", name, namespace, held)
				}
			}
			got := l.Exec(pod, "echo $(hostname) $(cat /proc/sys/net/ipv4/tcp_keepalive_time /proc/sys/net/ipv4/ip_unprivileged_port_start)")
			if name != "host" && got != "named 77 0" {
				t.Errorf("%s: its host name and sysctls are %q", name, got)
			}
		}
		if got := l.Do("sh", "-c", "echo $(hostname) $(cat /proc/sys/net/ipv4/tcp_keepalive_time)"); got != lab.NodeName+" 7200" {
			t.Errorf("the host's name and sysctl became %q", got)
		}
	})
}

func TestAShimStartsOnOneCPUAndItsContainersDoNot(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true}, func(l *lab.Lab) {
		l.Static("plain", manifest(l, "plain", "trap exit TERM; "+idle, "", ""))
		container := l.Do("cat", bundles+containerOf(l.Ready("plain"))+"/init.pid")
		for pid, want := range map[string]string{shimOf(l, container): "GOMAXPROCS=1", container: ""} {
			if got := l.Do("sh", "-c", "tr '\\0' '\\n' </proc/"+pid+"/environ | sed -n /^GOMAXPROCS=/p"); got != want {
				t.Errorf("%s started with %q, want %q", l.Do("cat", "/proc/"+pid+"/comm"), got, want)
			}
		}
	})
}

func TestAHolderOutlivesTheRuntimeButNotItsShim(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true}, func(l *lab.Lab) {
		names := []string{"stays", "holder", "shim"}
		pods, pids := map[string]*v1.Pod{}, map[string]string{}
		for _, name := range names {
			l.Static(name, manifest(l, name, "trap exit TERM; "+idle, "", ""))
			pods[name] = l.Ready(name)
			pids[name], _ = sandboxProcess(l, pods[name])
		}
		l.Containerd.Kill()
		l.Containerd.Start()
		l.UntilSucceeds("ctr", "--connect-timeout=1s", "version")

		// A container can start in the sandbox again.
		l.Do("sh", "-c", "kill $(cat "+bundles+containerOf(pods["stays"])+"/init.pid)")
		l.Do("sh", "-c", "kill -KILL "+pids["holder"]+" "+shimOf(l, pids["shim"]))
		for _, name := range names {
			if pid, _ := sandboxProcess(l, restartedOnce(l, name)); (pid == pids[name]) != (name == "stays") {
				t.Errorf("%s: its holder was %s, and is %s", name, pids[name], pid)
			}
			l.Do("rm", lab.Manifests+"/"+name+".yaml")
		}
		awaitNoShims(l)
	})
}

func TestAPodKeepsTheOCIRuntimeAndTheSandboxThatItBeganWith(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true, RuntimeFlags: []string{"--oci-runtime=runc", "--pause-containers"}}, func(l *lab.Lab) {
		l.Static("old", manifest(l, "old", "trap exit TERM; "+idle, "", ""))
		old := l.Ready("old")
		l.Containerd.Stop()
		l.Containerd.Argv = slices.Concat(l.Containerd.Argv, []string{"--oci-runtime=auto", "--pause-containers=false"})
		l.Containerd.Start()
		l.Static("new", manifest(l, "new", "trap exit TERM; "+idle, "", ""))
		l.Ready("new")
		l.Do("sh", "-c", "kill $(cat "+bundles+containerOf(old)+"/init.pid)")
		for want, pod := range map[string]*v1.Pod{"runc pause": restartedOnce(l, "old"), "crun pod-holder": l.Ready("new")} {
			if _, process := sandboxProcess(l, pod); ociRuntimeOf(l, pod)+" "+process != want {
				t.Errorf("%s has %s and %s, want %s", pod.Name, ociRuntimeOf(l, pod), process, want)
			}
		}
		l.Do("rm", lab.Manifests+"/old.yaml", lab.Manifests+"/new.yaml")
		awaitNoShims(l)
	})
}

// slowRunc waits for the file "go" before it starts a container, and makes the file "waiting" meanwhile.
const slowRunc = `#!/bin/sh
case " $* " in *" start "*) touch %[1]s/waiting; until [ -e %[1]s/go ]; do sleep 0.05; done; rm %[1]s/go %[1]s/waiting ;; esac
exec %[2]s "$@"
`

func TestAJobSurvivesTheAgentsDeathAndTheRuntimesRestartDuringItsStart(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true, RuntimeFlags: []string{"--oci-runtime=runc"}}, func(l *lab.Lab) {
		slow := l.Dir + "/runc"
		l.Write(slow, fmt.Sprintf(slowRunc, l.Dir, l.Do("readlink", "/run/containerd/bin/runc")))
		l.Do("chmod", "+x", slow)
		begin := func(name string) {
			l.Do("ln", "-sf", slow, "/run/containerd/bin/runc")
			l.Static(name, manifest(l, name, "echo "+name+" >>/out/journal", "", "restartPolicy: Never"))
			l.UntilSucceeds("test", "-e", l.Dir+"/waiting")
		}
		begin("first")
		l.Agent.Kill()
		l.Agent.Start()
		l.Await("first", "to be known again", func(*v1.Pod) bool { return true })
		time.Sleep(time.Second) // An agent that gives the start up does so at once.
		l.Write(l.Dir+"/go", "")
		ended(l, "first", v1.PodSucceeded)

		begin("second")
		release := time.AfterFunc(time.Second, func() { _ = os.WriteFile(l.Dir+"/go", nil, 0o600) })
		defer release.Stop()
		l.Containerd.Stop()
		l.Containerd.Start()
		ended(l, "second", v1.PodSucceeded)
		awaitJournal(l, "first second")
	})
}

func TestAJobThatEndsWhileTheRuntimeIsDeadKeepsItsExitCodeAndLog(t *testing.T) {
	lab.Run(t, lab.Options{BundledRuntime: true}, func(l *lab.Lab) {
		var pids []string
		for name, end := range map[string]string{"good": "echo done", "bad": "echo broken >&2; exit 3", "silent": "true"} {
			l.Static(name, manifest(l, name, "until [ -e /out/go ]; do sleep 0.1; done; "+end, "", "restartPolicy: Never"))
			pids = append(pids, l.Do("cat", bundles+containerOf(l.Ready(name))+"/init.pid"))
		}
		l.Containerd.Kill()
		l.Write(l.Dir+"/go", "")
		for _, pid := range pids {
			l.UntilSucceeds("test", "!", "-e", "/proc/"+pid)
		}
		l.Containerd.Start()
		ended(l, "good", v1.PodSucceeded)
		if exit := ended(l, "bad", v1.PodFailed).Status.ContainerStatuses[0].State.Terminated; exit.ExitCode != 3 {
			t.Errorf("the job ended with %+v, want code 3", exit)
		}
		ended(l, "silent", v1.PodSucceeded)
		for name, want := range map[string]string{"good": "done", "bad": "broken"} {
			if got := l.Do("deckhand", "logs", name); got != want {
				t.Errorf("the log of %s is %q, want %q", name, got, want)
			}
		}
	})
}
