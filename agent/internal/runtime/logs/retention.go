package logs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"deckhand/internal/rmtree"
	"deckhand/internal/sleep"
	"deckhand/internal/wake"
)

const (
	// retainFor is how long a deleted pod's logs stay. Log shippers scan for new files
	// as seldom as once a minute, and a short job can come and go between two scans.
	retainFor = 90 * time.Second
	// minSweepInterval lets one search of the links serve many pods that were deleted together.
	minSweepInterval = time.Second
	// markerName is a file in a deleted pod's log folder. It lists the pod's log
	// files, one on each line, and its modification time is that of the deletion.
	markerName = ".deleted"
)

// retention removes the logs of deleted pods, and their links, after retainFor.
//
// It keeps no list on disk. A restarted agent finds each folder as the leftover
// of a pod and calls Retain again, which reads the time from the marker.
type retention struct {
	linksDir     string
	diskPressure *atomic.Bool
	wake         wake.Signal

	mu      sync.Mutex
	folders map[string]*retained // by path
}

// A retained folder is that of one deleted pod.
type retained struct {
	dir   string
	until time.Time

	mu     sync.Mutex // held while the folder is removed
	reused bool       // a new pod with the same UID logs there
	done   bool       // removed, or replaced by a later deletion
}

func newRetention(linksDir string, diskPressure *atomic.Bool) *retention {
	return &retention{linksDir: linksDir, diskPressure: diskPressure, folders: map[string]*retained{}}
}

// Retain takes over the log folder of a pod that is gone. It removes the folder
// at once if it holds no log, or if the disk is under pressure or full.
func (r *retention) Retain(dir string) error {
	r.replace(dir, nil)
	files, err := logFiles(dir)
	if err != nil {
		return err
	}
	folder := &retained{dir: dir}
	if len(files) == 0 || r.diskPressure.Load() { // A link is made before its log, so even an empty folder may have one.
		return r.remove(folder)
	}
	if !slices.Equal(files, DeletedPodsFiles(dir)) {
		err = os.WriteFile(filepath.Join(dir, markerName), []byte(strings.Join(files, "\n")+"\n"), 0o600)
	}
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return r.remove(folder)
	}
	folder.until = expiry(dir) // If the marker could not be written, a restart of the agent only keeps the logs for longer.
	r.replace(dir, folder)
	return nil
}

// Reuse must be called before a pod logs to a folder. A static pod that is put back has
// its old UID, and so its old folder. After Reuse, only the deleted pod's files are
// removed from it.
func (r *retention) Reuse(dir string) {
	r.mu.Lock()
	folder := r.folders[dir]
	r.mu.Unlock()
	if folder != nil {
		folder.mu.Lock()
		defer folder.mu.Unlock()
		folder.reused = true
	} else if len(DeletedPodsFiles(dir)) > 0 { // The agent has restarted since.
		r.replace(dir, &retained{dir: dir, until: expiry(dir), reused: true})
	}
}

// ReclaimDisk removes the logs of all deleted pods now, and reports whether there were any.
func (r *retention) ReclaimDisk(ctx context.Context) bool {
	return r.sweep(ctx, time.Now().Add(retainFor))
}

// DeletedPodsFiles returns the files in a log folder that belong to a deleted
// pod, each as CONTAINER/NAME.
func DeletedPodsFiles(dir string) []string {
	list, _ := os.ReadFile(filepath.Join(dir, markerName)) // Usually there is none.
	return strings.Fields(string(list))
}

// logFiles lists a folder's files as CONTAINER/NAME, in order.
func logFiles(dir string) (files []string, err error) {
	containers, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, container := range containers {
		if !container.IsDir() {
			continue
		}
		entries, err := os.ReadDir(filepath.Join(dir, container.Name()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			files = append(files, container.Name()+"/"+entry.Name())
		}
	}
	return files, err
}

// expiry returns when a folder is due for removal, which is never later than retainFor from now.
func expiry(dir string) time.Time {
	var age time.Duration
	if marker, err := os.Stat(filepath.Join(dir, markerName)); err == nil {
		age = max(time.Since(marker.ModTime()), 0)
	}
	return time.Now().Add(retainFor - age)
}

// replace sets or, for nil, drops a folder's entry. It waits for a removal that
// the old entry has begun.
func (r *retention) replace(dir string, folder *retained) {
	r.mu.Lock()
	old := r.folders[dir]
	delete(r.folders, dir)
	if folder != nil {
		r.folders[dir] = folder
		r.wake.Fire()
	}
	r.mu.Unlock()
	if old != nil {
		old.mu.Lock()
		defer old.mu.Unlock()
		old.done = true
	}
}

func (r *retention) run(ctx context.Context) {
	for {
		if r.diskPressure.Load() {
			r.ReclaimDisk(ctx)
		} else {
			r.sweep(ctx, time.Now())
		}
		if !sleep.For(ctx, minSweepInterval) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-r.wake.C():
		case <-r.nextExpiry():
		}
	}
}

// nextExpiry returns a channel that yields when the first folder is due, or nil if none
// is retained.
func (r *retention) nextExpiry() <-chan time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.folders) == 0 {
		return nil
	}
	wait := retainFor
	for _, folder := range r.folders {
		wait = min(wait, time.Until(folder.until))
	}
	return time.After(wait)
}

// sweep removes the folders that are due by the given time. It reports whether there
// were any and all were removed. One that cannot be removed is tried again after
// retainFor.
func (r *retention) sweep(ctx context.Context, by time.Time) bool {
	var due []*retained
	r.mu.Lock()
	for _, folder := range r.folders {
		if !folder.until.After(by) {
			folder.until = time.Now().Add(retainFor)
			due = append(due, folder)
		}
	}
	r.mu.Unlock()
	if len(due) == 0 {
		return false
	}
	err := r.remove(due...)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove the logs of a deleted pod; trying again", "retryIn", retainFor)
	}
	return err == nil
}

func (r *retention) remove(folders ...*retained) error {
	links, all := r.linksByFolder(folders)
	if all != nil {
		return all
	}
	for _, folder := range folders {
		if err := folder.remove(links[folder.dir]); err != nil {
			all = errors.Join(all, err)
			continue
		}
		r.mu.Lock()
		if r.folders[folder.dir] == folder {
			delete(r.folders, folder.dir)
		}
		r.mu.Unlock()
	}
	return all
}

type link struct{ path, target string }

// linksByFolder returns the links to each of the folders, and perhaps others. It lists
// all links, since the name of a link is unknown if someone else removed its container.
func (r *retention) linksByFolder(folders []*retained) (map[string][]link, error) {
	entries, err := os.ReadDir(r.linksDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// A folder is named NAMESPACE_POD_UID, and a link POD_NAMESPACE_CONTAINER-ID.log unless it had to be shortened.
	pods := map[[2]string]bool{}
	for _, folder := range folders {
		if parts := strings.SplitN(filepath.Base(folder.dir), "_", 3); len(parts) == 3 {
			pods[[2]string{parts[1], parts[0]}] = true
		}
	}
	links := map[string][]link{}
	for _, entry := range entries {
		if parts := strings.SplitN(entry.Name(), "_", 3); len(parts) == 3 && !pods[[2]string(parts)] {
			continue
		}
		path := filepath.Join(r.linksDir, entry.Name())
		if target, err := os.Readlink(path); err == nil {
			dir := filepath.Dir(filepath.Dir(target))
			links[dir] = append(links[dir], link{path, target})
		}
	}
	return links, nil
}

func (f *retained) remove(links []link) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.done {
		return nil
	}
	var files []string // of the deleted pod, if another shares the folder
	if f.reused {
		own, err := logFiles(f.dir)
		if err != nil {
			return err
		}
		listed := DeletedPodsFiles(f.dir)
		for _, name := range own {
			if slices.Contains(listed, name) {
				files = append(files, filepath.Join(f.dir, name))
			}
		}
	}
	var err error
	for _, link := range links {
		if !f.reused || slices.Contains(files, link.target) {
			err = errors.Join(err, removeFiles(link.path))
		}
	}
	if f.reused {
		err = errors.Join(err, removeFiles(append(files, filepath.Join(f.dir, markerName))...))
	} else {
		err = errors.Join(err, rmtree.Remove(f.dir))
	}
	f.done = err == nil
	return err
}
