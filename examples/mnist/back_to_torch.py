"""Copy the weights that train.py saved into the PyTorch model, and test that."""

import numpy as np
import torch
from compile_net import make_net

import firmstep


def main() -> None:
    net = make_net().eval()
    firmstep.load_program("trained.fprog").session().module.copy_to(net)
    images, labels = map(torch.from_numpy, np.load("test.npz").values())
    accuracy = (net(images.float()).argmax(1) == labels).double().mean()
    print(f"PyTorch: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
