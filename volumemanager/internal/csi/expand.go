package csi

import (
	"context"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"

	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/volume"
)

// expand grows a volume with NodeExpandVolume, if its driver has that call.
func (p *Plugin) expand(ctx context.Context, s *session, spec *volume.Spec) error {
	if !s.capabilities[csipb.NodeServiceCapability_RPC_EXPAND_VOLUME] {
		p.Expander.Settle(spec)
		return nil
	}
	return p.Expander.Expand(ctx, spec, func(ctx context.Context, size resource.Quantity) (expansion.Outcome, error) {
		err := p.callExpand(ctx, s, spec, size)
		return outcomeOf(err), err
	})
}

// outcomeOf follows CSI's rules for NodeExpandVolume. FAILED_PRECONDITION means that the volume cannot grow while it is in use.
func outcomeOf(err error) expansion.Outcome {
	switch code := status.Code(err); {
	case mayStillBeRunning(err):
		return expansion.Unfinished
	case code == codes.FailedPrecondition, code == codes.Unimplemented:
		return expansion.Refused
	case code == codes.InvalidArgument, code == codes.OutOfRange, code == codes.NotFound:
		return expansion.Infeasible
	}
	return expansion.Failed
}

func (p *Plugin) callExpand(ctx context.Context, s *session, spec *volume.Spec, size resource.Quantity) error {
	secrets, err := p.secrets(ctx, spec, source(spec).NodeExpandSecretRef)
	if err != nil {
		return err
	}
	_, err = s.NodeExpandVolume(ctx, &csipb.NodeExpandVolumeRequest{VolumeId: spec.Ref.Handle, VolumePath: p.targetPath(spec.Ref),
		StagingTargetPath: p.stagingPathToSend(spec.Ref, s), VolumeCapability: p.capability(spec, s), Secrets: secrets,
		CapacityRange: &csipb.CapacityRange{RequiredBytes: size.Value()}})
	return callError("NodeExpandVolume", spec.Ref.Driver, err)
}
