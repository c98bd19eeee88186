"""Train the program from compile_net.py, in the folder that holds its files. It needs no torch."""

import numpy as np

import firmstep

EPOCHS, BATCH = 5, 32


def main() -> None:
    program = firmstep.load_program("mnist.fprog")
    print(program.plan)
    images, labels = np.load("train.npz").values()
    test_images, test_labels = np.load("test.npz").values()

    schedule = firmstep.CosineSchedule(warmup_steps=20, total_steps=EPOCHS * len(labels) // BATCH)
    session = program.session(lr=0.01, schedule=schedule)
    for epoch in range(1, EPOCHS + 1):
        (loss,) = session.fit(images, labels, batch_size=BATCH)
        accuracy = np.mean(session.predict(test_images).argmax(axis=1) == test_labels)
        print(f"epoch {epoch}: loss {loss:.3f}, test accuracy {accuracy:.1%}")
    session.module.save("trained.fprog")


if __name__ == "__main__":
    main()
