// Package pluginwatcher finds node plugins (CSI, DRA and device plugins) by
// their sockets and registers each with the handler for its type.
//
// The folder is the truth: a file event only prompts a rescan. Any socket
// counts, in subfolders too, unless its name or a folder's starts with a dot.
// Nothing in the folder is ever removed.
//
// # Concurrency
//
// Each socket has a goroutine. Calls for one path never overlap, and a hung
// plugin delays only itself.
//
// # Restarts
//
// Nothing is saved, and the agent's exit deregisters nothing. A socket made
// anew at the same path is a new plugin: the old one is deregistered first.
package pluginwatcher

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/klog/v2"
)

// A Handler serves one type of plugin. Calls for different sockets may
// overlap, also for one plugin name: while a plugin is upgraded it has two
// sockets, and the handler tells them apart by the socket argument.
type Handler interface {
	// Register validates and registers a plugin. Its error is sent to the
	// plugin, and the registration is tried again later. ctx ends with the call.
	Register(ctx context.Context, name, endpoint, socket string, versions []string) error
	// Deregister follows each successful Register, once the socket is gone.
	Deregister(name, endpoint, socket string)
}

// A Plugin is the state of one socket.
type Plugin struct {
	Socket string
	// Type, Name, Endpoint and Versions are empty until the plugin has answered.
	Type, Name, Endpoint string
	Versions             []string
	Registered           bool
	Problem              string // why it is not registered
}

// A Watcher watches one registry folder.
type Watcher struct {
	dir      string
	handlers map[string]Handler

	mu        sync.Mutex
	instances map[string]*instance // by path; the last at each, until it has ended
}

// New returns a watcher of dir. The handlers' keys are the plugin types of the
// registration API, such as "CSIPlugin".
func New(dir string, handlers map[string]Handler) *Watcher {
	return &Watcher{dir: dir, handlers: handlers, instances: map[string]*instance{}}
}

// Plugins lists the sockets in the folder, sorted by path.
func (w *Watcher) Plugins() []Plugin {
	w.mu.Lock()
	defer w.mu.Unlock()
	var list []Plugin
	for _, in := range w.instances {
		list = append(list, *in.state.Load())
	}
	slices.SortFunc(list, func(a, b Plugin) int { return strings.Compare(a.Socket, b.Socket) })
	return list
}

// rescanDelay is the wait after a scan that could not see or watch everything.
const rescanDelay = 5 * time.Second

// Run watches until ctx ends, and returns after its goroutines have.
func (w *Watcher) Run(ctx context.Context) error {
	events, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("watch %s: %w", w.dir, err)
	}
	defer func() { _ = events.Close() }()
	var running sync.WaitGroup
	defer running.Wait()
	for {
		var retry <-chan time.Time
		sockets, err := w.scan(events)
		if err != nil {
			klog.FromContext(ctx).Error(err, "Cannot watch the whole plugin folder", "path", w.dir)
			retry = time.After(rescanDelay)
		}
		w.update(ctx, &running, sockets, err == nil)
		select {
		case <-ctx.Done():
			return nil
		case <-events.Events:
		case err := <-events.Errors:
			klog.FromContext(ctx).V(2).Info("File events were lost; scanning the plugin folder", "err", err)
		case <-retry:
		}
	}
}

// scan watches each folder before it reads it, so that no socket slips between.
func (w *Watcher) scan(events *fsnotify.Watcher) (map[string]fs.FileInfo, error) {
	if err := os.MkdirAll(w.dir, 0o750); err != nil {
		return nil, err
	}
	sockets := map[string]fs.FileInfo{}
	var problems []error
	top := w.dir + "/" // The slash follows a link to the folder.
	err := filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case path != top && strings.HasPrefix(entry.Name(), "."):
			if entry.IsDir() {
				return fs.SkipDir
			}
		case entry.IsDir():
			err = events.Add(path)
		case entry.Type()&(fs.ModeSocket|fs.ModeSymlink) != 0:
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				sockets[path] = info
			}
		}
		if !errors.Is(err, fs.ErrNotExist) {
			problems = append(problems, err)
		}
		return nil
	})
	return sockets, errors.Join(append(problems, err)...)
}

// update starts and ends instances. A scan that is not complete proves no absence.
func (w *Watcher) update(ctx context.Context, running *sync.WaitGroup, sockets map[string]fs.FileInfo, complete bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for path, in := range w.instances {
		if info, ok := sockets[path]; (ok && !in.is(info)) || (!ok && complete) {
			in.gone = true
			in.cancel()
		}
	}
	for path, info := range sockets {
		previous := w.instances[path]
		if previous != nil && !previous.gone {
			continue
		}
		life, cancel := context.WithCancel(ctx)
		in := newInstance(path, info, cancel)
		w.instances[path] = in
		running.Go(func() {
			defer close(in.ended)
			if previous != nil {
				<-previous.ended
			}
			in.run(ctx, life, w.handlers)
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.instances[path] == in {
				delete(w.instances, path)
			}
		})
	}
}
