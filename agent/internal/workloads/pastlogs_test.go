package workloads

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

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
		m.wait(time.Second)
		expectLog(m.status().Past)
	})
}
