package source

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/record"
)

func manifestOf(name, image string) []byte {
	return fmt.Appendf(nil, "{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {containers: [{name: c, image: %s}]}}", name, image)
}

func newStatic(recordPath string) (*Static, <-chan string) {
	reports := make(chan string, 100)
	return &Static{Node: "n", Record: record.File[map[string][]byte]{Path: recordPath, Version: RecordVersion}, Report: func(r Report) {
		var words []string
		for _, pod := range r.Pods {
			words = append(words, pod.Name+"="+pod.Spec.Containers[0].Image)
		}
		for _, name := range r.Unknown {
			words = append(words, "unknown "+filepath.Base(name))
		}
		reports <- strings.Join(words, ", ")
	}}, reports
}

func expect(t *testing.T, reports <-chan string, want string) {
	t.Helper()
	select {
	case got := <-reports:
		if got != want {
			t.Fatalf("reported %q, want %q", got, want)
		}
	case <-time.After(time.Minute):
		t.Fatalf("no report, want %q", want)
	}
}

func TestABadManifestStandsForItsLastGoodOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record.json")
	s, reports := newStatic(path)
	s.load(t.Context(), podstate.FromFile)
	s.apply(t.Context(), map[string]text{"a": {data: manifestOf("a", "one")}, "b": {data: manifestOf("a", "twin")}})
	expect(t, reports, "a-n=one")
	if got := s.Problems(); len(got) != 1 || !strings.Contains(got[0], "b: pod default/a-n is already defined in a") {
		t.Errorf("problems: %q", got)
	}
	s.apply(t.Context(), map[string]text{"a": {data: []byte("{{")}, "new": {data: []byte("{{")}})
	expect(t, reports, "a-n=one, unknown new")

	s, reports = newStatic(path) // The agent restarts.
	s.load(t.Context(), podstate.FromFile)
	s.apply(t.Context(), map[string]text{"a": {err: os.ErrPermission}})
	expect(t, reports, "a-n=one")
	s.apply(t.Context(), map[string]text{"a": {data: []byte("# commented out")}})
	expect(t, reports, "")
}

func TestRecordOfVersion1Opens(t *testing.T) {
	s, reports := newStatic("testdata/manifests-file.v1.json")
	s.load(t.Context(), podstate.FromFile)
	s.apply(t.Context(), map[string]text{"/etc/kubernetes/manifests/a.yaml": {err: os.ErrPermission}})
	expect(t, reports, "a-n=one")
}

// follow runs a source until the test ends.
func follow(t *testing.T, run func(context.Context)) {
	done := make(chan struct{})
	go func() { defer close(done); run(t.Context()) }()
	t.Cleanup(func() { <-done })
}

func TestFolderIsFollowedByItsEvents(t *testing.T) {
	root := t.TempDir()
	dir, staging := filepath.Join(root, "manifests"), t.TempDir()
	s, reports := newStatic(filepath.Join(t.TempDir(), "record.json"))
	follow(t, func(ctx context.Context) { s.FollowPath(ctx, dir, 24*time.Hour) })
	expect(t, reports, "")

	write := func(path, name string) error {
		return os.WriteFile(filepath.Join(staging, path), manifestOf(name, "one"), 0o600)
	}
	if err := errors.Join(
		write("plain", "a"), write("a.yaml.bak", "x"), write("a.yaml~", "y"), write(".hidden", "z"), write(".target", "linked"),
		os.Symlink(".target", filepath.Join(staging, "z.yaml")), os.Mkdir(filepath.Join(staging, "sub"), 0o700),
		syscall.Mkfifo(filepath.Join(staging, "pipe"), 0o600), os.Rename(staging, dir),
	); err != nil {
		t.Fatal(err)
	}
	expect(t, reports, "a-n=one, linked-n=one")
	if err := os.Remove(filepath.Join(dir, "plain")); err != nil {
		t.Fatal(err)
	}
	expect(t, reports, "linked-n=one")
}

func TestURLOutlivesItsServerAndKeepsItsLoginPrivate(t *testing.T) {
	var failing atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if failing.Load() || r.Header.Get("X-Fleet") != "north" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = w.Write(manifestOf("a", "one"))
	}))
	t.Cleanup(server.Close)
	address, err := url.Parse(server.URL + "/pods?token=hunter2")
	if err != nil {
		t.Fatal(err)
	}
	s, reports := newStatic(filepath.Join(t.TempDir(), "record.json"))
	follow(t, func(ctx context.Context) {
		s.FollowURL(ctx, address, http.Header{"x-fleet": {"north"}}, time.Millisecond)
	})
	expect(t, reports, "a-n=one")
	failing.Store(true)
	expect(t, reports, "a-n=one")
	if got := fmt.Sprint(s.Problems()); !strings.Contains(got, "status 503") || strings.Contains(got, "hunter2") {
		t.Errorf("problems: %s", got)
	}
}
