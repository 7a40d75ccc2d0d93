package images

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"time"

	providerv1 "k8s.io/kubelet/pkg/apis/credentialprovider/v1"
)

const (
	providerTimeout = time.Minute
	// maxOutput bounds what is kept of a provider's response.
	maxOutput = 1 << 20
)

// call runs the provider. What it prints stays out of errors, which reach the log, events
// and the pod's status: either output may hold a secret that the agent cannot recognise.
func (p *Provider) call(ctx context.Context, request providerv1.CredentialProviderRequest) (*providerv1.CredentialProviderResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, providerTimeout)
	defer cancel()
	input, _ := json.Marshal(request) // API types always encode.
	var stdout firstBytes
	command := exec.CommandContext(ctx, p.program, p.config.Args...)
	command.Stdin = bytes.NewReader(append(input, '\n'))
	command.Stdout = &stdout
	command.Env = os.Environ()
	command.WaitDelay = time.Second
	for _, variable := range p.config.Env {
		command.Env = append(command.Env, variable.Name+"="+variable.Value)
	}
	err := command.Run()
	if ctx.Err() != nil && err != nil {
		err = fmt.Errorf("no answer within %s", providerTimeout)
	}
	var response providerv1.CredentialProviderResponse
	understood := json.Unmarshal(stdout, &response) == nil && response.Kind == "CredentialProviderResponse" && response.APIVersion == p.config.APIVersion
	if err == nil && !understood {
		err = fmt.Errorf("its answer is not a CredentialProviderResponse of %s, of at most %d MiB", p.config.APIVersion, maxOutput>>20)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; run it by hand on the node to see its output", err)
	}
	return &response, nil
}

// firstBytes keeps the first maxOutput bytes that are written to it.
type firstBytes []byte

func (b *firstBytes) Write(p []byte) (int, error) {
	*b = append(*b, p[:min(len(p), maxOutput-len(*b))]...)
	return len(p), nil
}
