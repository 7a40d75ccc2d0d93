package bundled

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/log"
	"github.com/fsnotify/fsnotify"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// quiet is how long an image folder must be left alone before it is read.
	quiet = 500 * time.Millisecond
	// pinnedLabel keeps an image from garbage collection: no registry could restore it.
	pinnedLabel = "io.cri-containerd.pinned"
)

// An importer imports each version of each archive once.
type importer struct {
	client *containerd.Client
	tried  map[string]time.Time // the modification time, by path
}

// importImages follows the image folders until ctx ends.
func (r *Runtime) importImages(ctx context.Context, readyFile string) {
	client, err := r.connect(ctx)
	if err != nil {
		return
	}
	defer func() { _ = client.Close() }()
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		log.L.WithError(err).Fatal("Cannot watch the image folders")
	}
	defer func() { _ = watcher.Close() }()
	for _, dir := range r.ImageDirs {
		if err := errors.Join(os.MkdirAll(dir, 0o700), watcher.Add(dir)); err != nil {
			log.L.WithError(err).WithField("folder", dir).Error("Cannot watch an image folder")
		}
	}
	i := importer{client, map[string]time.Time{}}
	i.scan(ctx, r.ImageDirs)
	if err := os.WriteFile(readyFile, nil, 0o600); err != nil {
		log.L.WithError(err).Error("Cannot say that the runtime is ready")
	}
	var settled <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-watcher.Events:
			settled = time.After(quiet)
		case err := <-watcher.Errors:
			log.L.WithError(err).Debug("Events of the image folders were lost")
			settled = time.After(quiet)
		case <-settled:
			i.scan(ctx, r.ImageDirs)
		}
	}
}

// connect waits until CRI answers, which is the last of containerd to start.
func (r *Runtime) connect(ctx context.Context) (*containerd.Client, error) {
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if _, err := os.Stat(r.socket()); err != nil {
			continue
		}
		client, err := containerd.New(r.socket(), containerd.WithDefaultNamespace("k8s.io"))
		if err != nil {
			continue
		}
		if _, err := imageService(client).ListImages(ctx, &cri.ListImagesRequest{}); err == nil {
			return client, nil
		}
		_ = client.Close()
	}
	return nil, ctx.Err()
}

func imageService(client *containerd.Client) cri.ImageServiceClient {
	return cri.NewImageServiceClient(client.Conn().(grpc.ClientConnInterface)) // It is made from an address.
}

func (i *importer) scan(ctx context.Context, dirs []string) {
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir) // A folder that cannot be read has been logged.
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			info, err := os.Stat(path)
			if err != nil || !info.Mode().IsRegular() || strings.HasPrefix(entry.Name(), ".") || i.tried[path].Equal(info.ModTime()) {
				continue
			}
			i.tried[path] = info.ModTime()
			if err := i.load(ctx, path); err != nil {
				log.L.WithError(err).WithField("file", path).Error("Cannot import an image archive; make it with docker save, podman save or ctr images export")
			}
		}
	}
}

func (i *importer) load(ctx context.Context, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	archive, err := compression.DecompressStream(file)
	if err != nil {
		return err
	}
	defer func() { _ = archive.Close() }()
	images, err := i.client.Import(ctx, archive, containerd.WithImageLabels(map[string]string{pinnedLabel: "pinned"}))
	if err == nil && len(images) == 0 {
		return errors.New("it holds no image with a name")
	}
	for _, image := range images {
		if err := errors.Join(containerd.NewImage(i.client, image).Unpack(ctx, ""), i.awaitListed(ctx, image.Name)); err != nil {
			return fmt.Errorf("image %s: %w", image.Name, err)
		}
		log.L.WithField("image", image.Name).Info("Imported an image")
	}
	return err
}

// awaitListed waits for CRI, which hears of an imported image a moment later.
func (i *importer) awaitListed(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for ; ; time.Sleep(10 * time.Millisecond) {
		reply, err := imageService(i.client).ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}})
		if err != nil || reply.GetImage() != nil {
			return err
		}
	}
}
