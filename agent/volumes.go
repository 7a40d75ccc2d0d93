package agent

import (
	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/config"
	"deckhand/agent/internal/kube"
	"deckhand/agent/internal/metrics"
	"deckhand/agent/internal/objects"
	"deckhand/volumemanager"
)

// newVolumes returns the volume manager, subscribed to the store's changes.
// client is nil when there is no cluster.
func newVolumes(cfg *config.Config, client *kube.Client, store *objects.Store, events *kube.Recorder,
	allocatable func() v1.ResourceList, onInUseChange func(), figures *metrics.Metrics,
) *volumemanager.Manager {
	options := volumemanager.Options{RootDir: cfg.RootDir, NodeName: cfg.NodeName, Objects: store, Events: events,
		Allocatable: allocatable, OnInUseChange: onInUseChange, OnOperation: figures.VolumeOperated}
	if client != nil {
		options.Cluster = &volumemanager.Cluster{
			Claims: func(namespace string) volumemanager.Resource[v1.PersistentVolumeClaim] {
				return client.PersistentVolumeClaims(namespace)
			},
			Volumes:     client.PersistentVolumes(),
			Drivers:     client.CSIDrivers(),
			Attachments: client.VolumeAttachments(),
			CSINodes:    client.CSINodes(),
			Nodes:       client.Nodes(),
		}
	}
	volumes := volumemanager.New(options)
	store.OnChange(volumes.ObjectsChanged)
	return volumes
}
