//go:build root

package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"deckhand/test/lab"
)

// serve runs a pod that notes its start and its stop in the journal.
func serve(l *lab.Lab, name, containerFields string) {
	l.Static(name, manifest(l, name, "trap 'echo -"+name+" >>/out/journal; exit' TERM; echo +"+name+" >>/out/journal; "+idle, containerFields, ""))
}

func containerOf(pod *v1.Pod) string {
	return strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
}

// onSmallDisk gives the agent a root folder of 8 MiB, with the pods "stays" and "goes".
func onSmallDisk(l *lab.Lab) (goes *v1.Pod) {
	l.Agent.Stop()
	l.Do("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", lab.RootDir)
	l.Agent.Start()
	serve(l, "stays", "")
	awaitJournal(l, "+stays")
	serve(l, "goes", "")
	awaitJournal(l, "+stays +goes")
	l.Exec(l.Ready("stays"), "echo kept >/data/file")
	return l.Ready("goes")
}

func expectRecovery(t *testing.T, l *lab.Lab, goes *v1.Pod) {
	l.Ready("new")
	l.Gone(goes)
	awaitJournal(l, "+stays +goes -goes +new")
	if got := l.Exec(l.Ready("stays"), "cat /data/file"); got != "kept" {
		t.Errorf("the emptyDir holds %q", got)
	}
}

func TestAFullDiskHoldsUpNeitherARestartNorAStop(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		goes := onSmallDisk(l)
		if _, err := l.Try("dd", "if=/dev/zero", "of="+lab.RootDir+"/filler"); err == nil || !strings.Contains(err.Error(), "No space") {
			t.Fatalf("filling the disk: %v", err)
		}
		l.Agent.Kill()
		l.Agent.Start()
		l.Ready("stays")
		l.Do("rm", lab.Manifests+"/goes.yaml")
		awaitJournal(l, "+stays +goes -goes")
		serve(l, "new", "")
		l.Await("new", "to be known", func(*v1.Pod) bool { return true })
		l.Do("rm", lab.RootDir+"/filler")
		expectRecovery(t, l, goes)
	})
}

func TestAReadOnlyDiskHoldsUpNoStop(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		goes := onSmallDisk(l)
		l.Until("the disk to be read-only", func() bool { // It is refused during a write.
			_, err := l.Try("mount", "-o", "remount,ro", lab.RootDir)
			return err == nil
		})
		l.Do("rm", lab.Manifests+"/goes.yaml")
		awaitJournal(l, "+stays +goes -goes")
		serve(l, "new", "")
		l.Await("new", "to say why it waits", func(pod *v1.Pod) bool { return strings.Contains(pod.Status.String(), "read-only file system") })
		l.Do("mount", "-o", "remount,rw", lab.RootDir)
		expectRecovery(t, l, goes)
	})
}

func TestDamagedStateFilesCostNothing(t *testing.T) {
	lab.Run(t, lab.Options{Config: "cpuManagerPolicy: static\nreservedSystemCPUs: '0'\n"}, func(l *lab.Lab) {
		l.Static("job", manifest(l, "job", "echo job >>/out/journal", "", "restartPolicy: Never"))
		ended(l, "job", v1.PodSucceeded)
		serve(l, "pinned", "resources: {limits: {cpu: 1, memory: 64Mi}}, readinessProbe: {exec: {command: ['true']}, timeoutSeconds: 30}")
		const cpus = "awk '/Cpus_allowed_list/ {print $2}' /proc/1/status"
		own, story := l.Exec(l.Ready("pinned"), cpus), "job +pinned"
		for name, damage := range map[string]func([]byte) []byte{
			"empty":   func([]byte) []byte { return nil },
			"cut":     func(data []byte) []byte { return data[:len(data)/2] },
			"garbage": func([]byte) []byte { return []byte("\x00\xff{]") },
		} {
			l.Agent.Kill()
			if damaged := damageAll(t, damage); damaged < 5 {
				t.Errorf("%s: there were only %d files to damage", name, damaged)
			}
			l.Agent.Start()
			serve(l, name, "")
			story += " +" + name
			if got := l.Exec(l.Ready(name), cpus); got == own || strings.HasPrefix(got, "0-") {
				t.Errorf("%s: a new pod has CPUs %s, of which %s is taken", name, got, own)
			}
			ended(l, "job", v1.PodSucceeded)
			if got := l.Exec(l.Ready("pinned"), cpus); got != own {
				t.Errorf("%s: the pinned pod moved from CPU %s to %s", name, own, got)
			}
			awaitJournal(l, story)
		}
	})
}

// damageAll rewrites every file of the root folder but the pods' own.
func damageAll(t *testing.T, damage func([]byte) []byte) (count int) {
	if err := filepath.WalkDir(lab.RootDir, func(path string, entry fs.DirEntry, err error) error {
		if path == lab.RootDir+"/pods" {
			return fs.SkipDir
		} else if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		count++
		if err != nil {
			return err
		}
		return os.WriteFile(path, damage(data), 0o600)
	}); err != nil {
		t.Fatal(err)
	}
	return count
}

func TestAFrozenRuntimeOnlyDelays(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		serve(l, "stuck", "")
		stuck := l.Ready("stuck")
		awaitJournal(l, "+stuck")

		l.Containerd.Signal(syscall.SIGSTOP)
		serve(l, "late", "")
		l.Await("late", "to be known", func(*v1.Pod) bool { return true })
		if !l.Healthy() {
			t.Error("a frozen runtime makes the agent unhealthy")
		}
		l.Containerd.Signal(syscall.SIGCONT)
		late := l.Ready("late")
		awaitJournal(l, "+stuck +late")

		shim, err := strconv.Atoi(shimOf(l, l.Do("cat", "/run/containerd/io.containerd.runtime.v2.task/k8s.io/"+containerOf(stuck)+"/init.pid")))
		if err != nil {
			t.Fatal(err)
		}
		l.Do("sh", "-c", "kill -STOP "+strconv.Itoa(shim))
		l.Do("rm", lab.Manifests+"/stuck.yaml", lab.Manifests+"/late.yaml")
		l.Gone(late)
		serve(l, "other", "")
		awaitJournal(l, "+stuck +late -late +other")
		l.Do("sh", "-c", "kill -CONT "+strconv.Itoa(shim))
		l.Gone(stuck)
		awaitJournal(l, "+stuck +late -late +other -stuck")
	})
}
