package workloads

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/logs"
	"deckhand/internal/atomicfile"
	"deckhand/internal/rmtree"
)

// maxPastLogBytes is how much is kept of the end of each log of a past pod.
const maxPastLogBytes = 256 << 10

func (m *Manager) pastLogsDir(uid types.UID) string { return filepath.Join(m.Dir, "logs", string(uid)) }

// syncPastLogs keeps the logs of the pods that a plan deletes or finds gone, and removes
// those that it forgets. A log is copied at both steps: the first copy is for a machine
// that stops in between, and the second has the pod's last lines.
func (m *Manager) syncPastLogs(before, after *state) error {
	var errs []error
	for _, pod := range before.Pods {
		i := slices.IndexFunc(after.Pods, func(p podRecord) bool { return p.UID == pod.UID })
		if i < 0 || after.Pods[i].Phase == deleted && pod.Phase != deleted {
			errs = append(errs, m.keepLogs(before.Spec.Namespace, pod))
		}
	}
	remembered := uidsOf(after)
	for _, uid := range uidsOf(before) {
		if !slices.Contains(remembered, uid) || after.Removed && len(after.Pods) == 0 {
			errs = append(errs, rmtree.Remove(m.pastLogsDir(uid)))
		}
	}
	return errors.Join(errs...)
}

func uidsOf(s *state) (all []types.UID) {
	for _, pod := range s.Pods {
		all = append(all, pod.UID)
	}
	for _, pod := range s.Past {
		all = append(all, pod.UID)
	}
	return all
}

// keepLogs copies the end of the latest log of each of a pod's containers.
func (m *Manager) keepLogs(namespace string, pod podRecord) error {
	dir := podstate.LogDir(m.PodLogsDir, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: pod.Name, UID: pod.UID}})
	containers, _ := os.ReadDir(dir) // A pod that never started has no logs.
	for _, container := range containers {
		files, _ := os.ReadDir(filepath.Join(dir, container.Name()))
		latest := -1
		for _, file := range files {
			if attempt, err := strconv.Atoi(strings.TrimSuffix(file.Name(), ".log")); err == nil {
				latest = max(latest, attempt)
			}
		}
		if latest < 0 {
			continue
		}
		text, err := logs.Tail(filepath.Join(dir, container.Name(), fmt.Sprintf("%d.log", latest)), math.MaxInt16, maxPastLogBytes)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		if err := errors.Join(err, os.MkdirAll(m.pastLogsDir(pod.UID), 0o700)); err != nil {
			return err
		}
		if err := atomicfile.Write(filepath.Join(m.pastLogsDir(pod.UID), container.Name()+".log"), []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// PastLog returns what is kept of a container's log, for a pod in [Status.Past] or [Status.Deleted].
func (m *Manager) PastLog(ctx context.Context, uid types.UID, container string) (string, error) {
	if len(validation.IsDNS1123Label(string(uid)))+len(validation.IsDNS1123Label(container)) > 0 {
		return "", fmt.Errorf("%q is not the name of a container", container)
	}
	return ask(ctx, m, func(l *loop) (string, error) { return l.pastLog(uid, container) })
}

func (l *loop) pastLog(uid types.UID, container string) (string, error) {
	var copyErr error // On a full disk, the first copy has to do.
	for _, s := range l.states {
		for _, pod := range s.Pods {
			if pod.UID == uid && pod.Phase == deleted { // Its first copy lacks what it wrote while it stopped.
				copyErr = l.keepLogs(s.Spec.Namespace, pod)
			}
		}
	}
	text, err := os.ReadFile(filepath.Join(l.pastLogsDir(uid), container+".log"))
	if errors.Is(err, os.ErrNotExist) {
		return "", cmp.Or(copyErr, fmt.Errorf("no log of container %q is kept; it may never have started", container))
	}
	return string(text), err
}
