package logs

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
)

// addLog makes a log of the pod in root/pod, and its link.
func addLog(t *testing.T, root, name string) {
	path, links := filepath.Join(root, "pod/c", name), filepath.Join(root, "links")
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.MkdirAll(links, 0o700),
		os.WriteFile(path, nil, 0o600), os.Symlink(path, filepath.Join(links, name))); err != nil {
		t.Fatal(err)
	}
}

func TestADeletedPodsLogs(t *testing.T) {
	const kept = "links/0.log pod/.deleted pod/c/0.log"
	type node struct {
		*Manager
		root, pod string
		expect    func(after time.Duration, files string)
	}
	pressure := []v1.NodeConditionType{v1.NodeDiskPressure}
	retain := func(t *testing.T, m *Manager, dir string) {
		if err := m.Retain(dir); err != nil {
			t.Fatal(err)
		}
	}
	for name, play := range map[string]func(*testing.T, node){
		"stay for 90 s": func(t *testing.T, n node) {
			retain(t, n.Manager, n.pod)
			n.expect(89*time.Second, kept)
			n.expect(2*time.Second, "")
		},
		"go at once under disk pressure": func(t *testing.T, n node) {
			n.SetPressure(pressure)
			retain(t, n.Manager, n.pod)
			n.expect(0, "")
		},
		"leave no link to a log that was never written": func(t *testing.T, n node) {
			if err := os.Remove(filepath.Join(n.pod, "c/0.log")); err != nil {
				t.Fatal(err)
			}
			retain(t, n.Manager, n.pod)
			n.expect(0, "")
		},
		"go when disk pressure begins": func(t *testing.T, n node) {
			retain(t, n.Manager, n.pod)
			n.expect(10*time.Second, kept)
			n.SetPressure(pressure)
			n.expect(time.Second, "")
		},
		"go before a pod is evicted": func(t *testing.T, n node) {
			retain(t, n.Manager, n.pod)
			if !n.ReclaimDisk(t.Context()) || n.ReclaimDisk(t.Context()) {
				t.Error("only the first call should find something")
			}
			n.expect(0, "")
		},
		"keep their time through a restart": func(t *testing.T, n node) {
			marker := filepath.Join(n.pod, markerName)
			appendTo(t, marker, "c/0.log\n")
			if err := os.Chtimes(marker, time.Time{}, time.Now().Add(-time.Minute)); err != nil {
				t.Fatal(err)
			}
			retain(t, n.Manager, n.pod)
			n.expect(29*time.Second, kept)
			n.expect(2*time.Second, "")
		},
		"take nothing of a new pod with the same UID": func(t *testing.T, n node) {
			retain(t, n.Manager, n.pod)
			n.Reuse(n.pod)
			addLog(t, n.root, "1.log")
			n.expect(91*time.Second, "links/1.log pod/c/1.log")
		},
		"nor after a restart": func(t *testing.T, n node) {
			appendTo(t, filepath.Join(n.pod, markerName), "c/0.log\n../links/1.log\n")
			n.Reuse(n.pod)
			addLog(t, n.root, "1.log")
			n.expect(91*time.Second, "links/1.log pod/c/1.log")
		},
		"do not shorten that pod's time": func(t *testing.T, n node) {
			retain(t, n.Manager, n.pod)
			n.Reuse(n.pod)
			addLog(t, n.root, "1.log")
			advance(time.Minute)
			retain(t, n.Manager, n.pod)
			n.expect(89*time.Second, "links/0.log links/1.log pod/.deleted pod/c/0.log pod/c/1.log")
			n.expect(2*time.Second, "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				root := t.TempDir()
				addLog(t, root, "0.log")
				play(t, node{runManager(t, root, nil), root, filepath.Join(root, "pod"), func(after time.Duration, want string) {
					t.Helper()
					advance(after)
					if got := listing(t, root); got != want {
						t.Errorf("after %s more: %q, want %q", after, got, want)
					}
				}})
			})
		})
	}
}

func TestOnlyADeletedPodsLinksGo(t *testing.T) {
	root := t.TempDir()
	links := filepath.Join(root, "links")
	for link, folder := range map[string]string{"web_ns_c-1.log": "ns_web_old", "web_ns_c-2.log": "ns_web_new", "db_ns_c-3.log": "ns_db_uid", "shortened.log": "ns_web_old"} {
		log := filepath.Join(root, folder, "c/0.log")
		if err := errors.Join(os.MkdirAll(filepath.Dir(log), 0o700), os.MkdirAll(links, 0o700), os.WriteFile(log, nil, 0o600), os.Symlink(log, filepath.Join(links, link))); err != nil {
			t.Fatal(err)
		}
	}
	if err := newRetention(links, nil).remove(&retained{dir: filepath.Join(root, "ns_web_old")}); err != nil {
		t.Fatal(err)
	}
	if left, err := os.ReadDir(links); err != nil || len(left) != 2 || left[0].Name() != "db_ns_c-3.log" || left[1].Name() != "web_ns_c-2.log" {
		t.Errorf("left %v, %v; want the links of the two other pods", left, err)
	}
}
