package workloads

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

func TestTheLogOfADeletedPodIsWholeBeforeAndAfterThePodGoes(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("Deployment", "one", "", ""))
		m.wait(5 * time.Second)
		pod := m.AllSnapshots()[0].Pod
		dir := filepath.Join(podstate.LogDir(m.manager.PodLogsDir, pod), "c")
		m.do(Stop, "Deployment", "web")
		m.wait(500 * time.Millisecond)
		line := []byte("2000-01-01T00:00:05Z stdout F last words\n")
		if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, "0.log"), line, 0o600)); err != nil {
			m.t.Fatal(err)
		}
		expectLog := func(pods []PastPod) {
			m.t.Helper()
			if len(pods) != 1 || pods[0].Name != pod.Name {
				m.t.Fatalf("got %+v, want only %s", pods, pod.Name)
			}
			if text, err := m.manager.PastLog(m.t.Context(), pods[0].UID, pods[0].Container); text != "last words\n" || err != nil {
				m.t.Errorf("its log is %q, %v", text, err)
			}
		}
		expectLog(m.status().Deleted)
		// A later copy that fails leaves the earlier one.
		if err := os.Mkdir(filepath.Join(dir, "1.log"), 0o700); err != nil {
			m.t.Fatal(err)
		}
		expectLog(m.status().Deleted)
		m.wait(time.Second)
		expectLog(m.status().Past)
	})
}

func TestAnEvictedPodDoesNotAnswerForItsSuccessorOfTheSameName(t *testing.T) {
	inFakeTime(t, func(m *machine) {
		m.apply(replicated("StatefulSet", "one", "", ""))
		m.wait(time.Minute)
		m.change(func() {
			for _, pod := range m.pods {
				pod.phase = v1.PodFailed
			}
		})
		m.wait(500 * time.Millisecond)
		if status := m.status(); len(status.Pods) != 2 || len(status.Deleted) > 0 {
			m.t.Errorf("its pods are %v, and the deleted ones %v; want two and none", status.Pods, status.Deleted)
		}
	})
}

func TestAJobsCauseAndItsLogAreOfThePodAtFault(t *testing.T) {
	const pair = "parallelism: 2, completions: 2, "
	fail := func(pod *fakePod) { pod.phase = v1.PodFailed }
	for name, tc := range map[string]struct {
		manifest string
		// hurt is done to the newest pod after 5 s. That pod is at fault, unless the job goes on with another.
		hurt func(*fakePod)
	}{
		"a retry hangs until the deadline": {job("one", "activeDeadlineSeconds: 100,"), fail},
		"one of two fails":                 {job("one", pair+"backoffLimit: 0,"), fail},
		"one of two is restarted too often": {
			strings.Replace(job("one", pair+"backoffLimit: 2,"), "Never", "OnFailure", 1), func(pod *fakePod) { pod.restarts = 2 },
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(tc.manifest)
				m.wait(5 * time.Second)
				atFault := m.status().Pods[0]
				m.change(func() {
					for _, pod := range m.pods {
						if pod.Name == atFault {
							tc.hurt(pod)
						}
					}
				})
				m.wait(45 * time.Second)
				if status := m.status(); status.Phase != Failed {
					atFault = status.Pods[0]
				}
				m.wait(150 * time.Second)
				m.expectPhase(Failed, atFault)
				if got := m.status().FailedPod; got == nil || got.Name != atFault {
					t.Errorf("the log is that of %+v, want %s", got, atFault)
				}
			})
		})
	}
}
