package images

import (
	"context"
	"fmt"
	"time"

	content "github.com/containerd/containerd/api/services/content/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const (
	reportPeriod = 5 * time.Second
	// slotPatience is how long a pull that shows no progress keeps its place
	// among a limited number.
	slotPatience = time.Minute
	// stallPatience is how long begun downloads may stand still. containerd
	// has three download slots for all pulls, so it is short if others wait.
	stallPatience, crowdedPatience = 2 * time.Minute, 15 * time.Second
	downloadSlots                  = 3
	// silentLimit ends a pull that shows no progress at all. It is long because
	// most runtimes report none, and unpacking reports none on any.
	silentLimit = 6 * time.Hour
)

// A Download is a blob that the runtime is fetching.
type Download struct {
	Bytes, Total int64
	UpdatedAt    time.Time
}

// ContainerdDownloads asks containerd's content service, the only place where a
// pull's progress shows. Any other runtime answers with an error.
func ContainerdDownloads(conn grpc.ClientConnInterface, namespace string) func(context.Context) ([]Download, error) {
	return func(ctx context.Context) ([]Download, error) {
		ctx = metadata.AppendToOutgoingContext(ctx, "containerd-namespace", namespace)
		reply, err := content.NewContentClient(conn).ListStatuses(ctx, &content.ListStatusesRequest{})
		var all []Download
		for _, s := range reply.GetStatuses() {
			all = append(all, Download{s.GetOffset(), s.GetTotal(), s.GetUpdatedAt().AsTime()})
		}
		return all, err
	}
}

// watch follows a pull until ctx ends, and ends it if it stalls. The runtime
// does not say whose a download is, so any that moves counts for every pull:
// a healthy pull is never taken for a stalled one.
func (m *Manager) watch(ctx context.Context, p *pull, releaseSlot func()) {
	began := time.Now()
	moved, bytesBefore := began, int64(0)
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(reportPeriod / 2):
		}
		bytes, total, unfinished := m.downloadedSince(ctx, began)
		if bytes != bytesBefore {
			moved, bytesBefore = time.Now(), bytes
		}
		still := time.Since(moved)
		m.mu.Lock()
		patience := stallPatience
		if len(m.pulls) > 1 && unfinished >= downloadSlots {
			patience = crowdedPatience
		}
		switch {
		case still >= 2*reportPeriod && (unfinished > 0 || bytes == 0):
			p.progress = fmt.Sprintf(": no download progress for %s", still.Truncate(2*reportPeriod))
		case total > 0:
			p.progress = fmt.Sprintf(": the node is downloading %.1f of %.1f MiB", float64(bytes)/(1<<20), float64(total)/(1<<20))
		}
		m.mu.Unlock()
		if still >= slotPatience {
			releaseSlot()
		}
		if unfinished > 0 && still >= patience || still >= silentLimit {
			p.cancel(fmt.Errorf("the pull stalled: nothing was downloaded for %s", still.Truncate(time.Second)))
		}
	}
}

// downloadedSince leaves out what earlier pulls abandoned.
func (m *Manager) downloadedSince(ctx context.Context, began time.Time) (bytes, total int64, unfinished int) {
	if m.Downloads == nil {
		return 0, 0, 0
	}
	downloads, _ := m.Downloads(ctx) // An error is the same as no news.
	for _, d := range downloads {
		if !d.UpdatedAt.Before(began.Add(-time.Second)) {
			bytes, total = bytes+d.Bytes, total+d.Total
			if d.Bytes < d.Total {
				unfinished++
			}
		}
	}
	return bytes, total, unfinished
}
