// Package csi stages and publishes volumes through CSI drivers. It is the counterpart of
// the kubelet's CSI volume plugin.
//
// A volume's record, vol_data.json, names its driver and handle. It is written before
// the driver is called, and removed only after the reverse call has succeeded. So
// whatever a driver may have done can be found and undone after a crash.
package csi

import (
	"context"
	"fmt"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/volume"
)

// callTimeout bounds one operation's calls to a driver.
const callTimeout = 2 * time.Minute

// Plugin implements [volume.Plugin] and [volume.Stager] for CSI volumes. It is safe for
// concurrent use, but relies on its caller to make one call at a time for each volume.
type Plugin struct {
	Root     volume.Root
	NodeName string
	Cluster  *volume.Cluster // nil with no cluster, where all volumes are inline
	Objects  volume.Objects
	Expander *expansion.Expander
	// Connect returns a client of a registered driver, and the function that closes it.
	Connect func(driver string) (csipb.NodeClient, func(), error)
}

// A session is one operation's connection to a driver.
type session struct {
	csipb.NodeClient
	capabilities map[csipb.NodeServiceCapability_RPC_Type]bool
	close        func()
}

// openSession connects to a driver and reads its capabilities. It also returns the
// context for the session's calls. Its errors are marked by [volume.NoEffect].
func (p *Plugin) openSession(ctx context.Context, driver string) (context.Context, *session, error) {
	client, disconnect, err := p.Connect(driver)
	if err != nil {
		return ctx, nil, volume.NoEffect(err)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	s := &session{client, map[csipb.NodeServiceCapability_RPC_Type]bool{}, func() { cancel(); disconnect() }}
	response, err := client.NodeGetCapabilities(ctx, &csipb.NodeGetCapabilitiesRequest{})
	if err != nil {
		s.close()
		return ctx, nil, volume.NoEffect(callError("NodeGetCapabilities", driver, err))
	}
	for _, capability := range response.Capabilities {
		s.capabilities[capability.GetRpc().GetType()] = true
	}
	return ctx, s, nil
}

func (s *session) stages() bool {
	return s.capabilities[csipb.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME]
}

// callError adds the method and the driver to a call's error, and keeps its gRPC code.
// It returns nil for nil.
func callError(method, driver string, err error) error {
	if err == nil {
		return nil
	}
	response := status.Convert(err)
	return fmt.Errorf("%s of driver %q: %w", method, driver, status.Error(response.Code(), volume.TruncateMessage(response.Message())))
}

// mayStillBeRunning reports whether the driver could still be working on a failed call.
func mayStillBeRunning(err error) bool {
	switch status.Code(err) {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted:
		return true
	default:
		return false
	}
}
