package logs

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/config/configtest"
)

type reopener func(ctx context.Context, id string) error

func (f reopener) ReopenContainerLog(ctx context.Context, r *cri.ReopenContainerLogRequest, _ ...grpc.CallOption) (*cri.ReopenContainerLogResponse, error) {
	return nil, f(ctx, r.GetContainerId())
}

const limits = "containerLogMaxSize: '10'\ncontainerLogMaxFiles: 3\ncontainerLogMonitorInterval: 24h"

func TestRotationsWithinASecondKeepTheNewestFilesInOrder(t *testing.T) {
	log := &liveLog{path: filepath.Join(t.TempDir(), "0.log")}
	r := NewRotator(reopener(func(context.Context, string) error { return os.WriteFile(log.path, nil, 0o600) }), configtest.New(t, limits))
	for _, text := range []string{"a", "b", "c", "d"} {
		appendTo(t, log.path, entry(1, "stdout", "F", text))
		if _, err := r.check(t.Context(), log); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := Tail(log.path, 9, 99); err != nil || got != "c\nd\n" {
		t.Errorf("kept %q, %v; want the last two beside an empty live file", got, err)
	}
}

func TestAFailedReopenPutsTheFileBackAndDeletesNothing(t *testing.T) {
	log := &liveLog{path: filepath.Join(t.TempDir(), "0.log")}
	for _, suffix := range []string{".20260101-000001", ".20260101-000002", ""} {
		appendTo(t, log.path+suffix, entry(1, "stdout", "F", "x"))
	}
	r := NewRotator(reopener(func(context.Context, string) error { return errors.New("not running") }), configtest.New(t, limits))
	if _, err := r.check(t.Context(), log); err == nil {
		t.Error("the failure was not reported")
	}
	_, statErr := os.Stat(log.path)
	if got, err := Tail(log.path, 9, 99); errors.Join(statErr, err) != nil || got != "x\nx\nx\n" {
		t.Errorf("kept %q, %v, %v", got, err, statErr)
	}
}

// The monitor interval is a day, so only notices can make this test end.
func TestWritesAndDeletionsWakeTheRotatorDespiteAHungNeighbour(t *testing.T) {
	dir := t.TempDir()
	path, reopened := filepath.Join(dir, "0.log"), make(chan struct{})
	r := NewRotator(reopener(func(ctx context.Context, id string) error {
		if id == "hung" {
			<-ctx.Done()
			return ctx.Err()
		}
		defer func() { reopened <- struct{}{} }()
		return os.WriteFile(path, nil, 0o600)
	}), configtest.New(t, limits))
	var group sync.WaitGroup
	t.Cleanup(group.Wait)
	r.Watch("hung", filepath.Join(dir, "1.log"))
	group.Go(func() { r.Run(t.Context()) })
	r.Watch("c", path)
	<-reopened // It was missing.
	for range 2 {
		appendTo(t, path, strings.Repeat("x", 10))
		<-reopened
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	<-reopened
	if old, err := rotatedFiles(path); err != nil || len(old) != 2 {
		t.Errorf("rotated files: %v, %v; want two", old, err)
	}
}
